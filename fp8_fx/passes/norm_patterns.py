"""Recognize RMSNorm and LayerNorm, as calls or as formulas, with their weight and bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_fx.compat.graphs import is_plain
from fp8_fx.formats.format import FLOATS
from fp8_fx.passes import effects, nodes
from fp8_fx.passes.nodes import argument, example, name_of

_CASTS = ("to", "float", "type_as")
_DEEPEST = 6  # nodes between a norm and its result


class NormMatch(NamedTuple):
    """`normed * (offset + weight) + bias`, as a graph spells it."""

    kind: str  # "rms" or "layer"
    x: fx.Node
    steps: list[fx.Node]  # in order; the last is the result
    eps: object  # It must turn out to be a float.
    weight: fx.Node | None = None
    bias: fx.Node | None = None
    offset: float = 0.0

    def ending_in(self, *steps: fx.Node) -> "NormMatch":
        return self._replace(steps=[*self.steps, *steps])


def norm_ending_at(result: fx.Node) -> NormMatch | None:
    """The norm of whole tokens that computes `result`, if nothing else uses its inner values."""
    norm = _match(result)
    if norm is None or not isinstance(norm.eps, float):
        return None
    if norm.weight in norm.steps or norm.bias in norm.steps:  # as in `n * n`
        return None
    is_private = all(set(step.users) <= set(norm.steps) for step in norm.steps[:-1])
    if not is_private or any(map(effects.written, norm.steps)):
        return None
    vectors = [example(vector) for vector in (norm.weight, norm.bias) if vector is not None]
    x = example(norm.x)
    for value in (x, *map(example, norm.steps), *vectors):
        if not (is_plain(value) and value.dtype in FLOATS and value.device == x.device):
            return None
    # A vector for all tokens, or [samples, 1, K] for each sample's own.
    shapes = [x.shape[-1:]]
    if x.ndim == 3:
        shapes.append((x.shape[0], 1, x.shape[2]))
    for shape in shapes:
        if all(nodes.same_sizes(vector.shape, shape) for vector in vectors):
            return norm._replace(steps=sorted(norm.steps))
    return None


def _match(node: object, depth: int = 0) -> NormMatch | None:
    """Walk back from a node: over a reshape, a bias, a weight and casts, to the norm itself."""
    if not isinstance(node, fx.Node) or not is_plain(example(node)) or depth > _DEEPEST:
        return None
    name = name_of(node)
    if name in ("rms_norm", "layer_norm"):
        return _call(node)
    if not node.args:
        return None
    if name in ("view", "reshape") and depth == 0:  # as GPT-2's linear flattens its input
        norm = _match(node.args[0], depth + 1)
        return norm.ending_in(node) if norm and _only_flattens_tokens(node, norm) else None
    if name in _CASTS:
        norm = _match(node.args[0], depth + 1)
        return norm.ending_in(node) if norm else None
    if name in ("add", "mul") and len(node.args) == 2 and not node.kwargs:
        left, right = node.args
        return _match_operands(node, left, right, depth) or _match_operands(
            node, right, left, depth
        )
    return None


def _only_flattens_tokens(reshape: fx.Node, norm: NormMatch) -> bool:
    after, before = example(reshape), example(reshape.args[0])
    is_flat = after.ndim == 2 and example(norm.x).ndim >= 2
    return is_flat and nodes.same_sizes(after.shape[-1:], before.shape[-1:])


def _match_operands(node: fx.Node, inner: object, other: object, depth: int) -> NormMatch | None:
    """For a sum or a product, if `inner` is on the way to the norm's input."""
    is_product = name_of(node) == "mul"
    if is_product and (norm := _formula(inner, other)):
        return norm.ending_in(node)
    if not isinstance(other, fx.Node) or not (norm := _match(inner, depth + 1)) or norm.bias:
        return None
    if not is_product:
        return norm.ending_in(node)._replace(bias=other) if norm.weight else None
    if norm.weight:
        return None
    if scale := _one_plus(other):
        return norm.ending_in(node, other)._replace(weight=scale, offset=1.0)
    return norm.ending_in(node)._replace(weight=other)


def _call(node: fx.Node) -> NormMatch | None:
    x, weight = argument(node, 0, "input"), argument(node, 2, "weight")
    shape = argument(node, 1, "normalized_shape")
    shape = example(shape) if isinstance(shape, fx.Node) else shape  # a slice of dynamic sizes
    if not isinstance(shape, Sequence) or len(shape) != 1:
        return None
    if name_of(node) == "rms_norm":
        eps = argument(node, 3, "eps")
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        return NormMatch("rms", x, [node], eps, weight)
    bias, eps = argument(node, 3, "bias"), argument(node, 4, "eps", 1e-5)
    return NormMatch("layer", x, [node], eps, weight, bias)


def _formula(x: Any, root: object) -> NormMatch | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, perhaps after a cast up to fp32."""
    steps, node = [], root
    for name in ("rsqrt", "add", "mean", "pow"):
        if not isinstance(node, fx.Node) or name_of(node) != name or not node.args:
            return None
        steps.append(node)
        node = node.args[0]
    _, shifted, mean, square = steps
    averaged = argument(mean, 1, "dim"), argument(mean, 2, "keepdim")
    if square.args != (x, 2) or averaged != (-1, True) or shifted.kwargs:
        return None
    if name_of(x) in _CASTS and len(x.users) == 2 and example(x).dtype == torch.float32:
        steps, x = [*steps, x], x.args[0]
    return NormMatch("rms", x, steps, shifted.args[1])


def _one_plus(node: fx.Node) -> fx.Node | None:
    """`scale`, if the node is `1 + scale` and serves nothing else."""
    others = [term for term in node.args if isinstance(term, fx.Node) or term != 1]
    is_sum = name_of(node) in ("add", "radd") and len(node.args) == 2 and not node.kwargs
    return node.all_input_nodes[0] if is_sum and len(others) == len(node.users) == 1 else None
