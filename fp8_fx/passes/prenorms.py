"""Fuse the norm before a linear into its quantizer, which reads whole tokens anyway.

y = fp8_fx.linear(rms_norm(x, w), ...)   ->   y = fp8_fx.linear(x, ..., norm="rms", norm_weight=w)

It knows RMSNorm and LayerNorm, the latter also with a diffusion model's `* (1 + scale) + shift`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_fx.compat.graphs import is_plain
from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.nodes import argument, example, name_of

_CASTS = ("to", "float", "type_as")


class NormMatch(NamedTuple):
    """`normed * (offset + weight) + bias`, as a graph spells it."""

    kind: str  # "rms" or "layer"
    x: fx.Node
    steps: list[fx.Node]  # in order; the last is the result
    eps: Any
    weight: fx.Node | None = None
    bias: fx.Node | None = None
    offset: float = 0.0


def fuse_prenorms(graph: fx.Graph) -> None:
    for result in dict.fromkeys(calls.arguments(call).x for call in calls.calls(graph)):
        readers, norm = list(result.users), norm_ending_at(result)
        if norm is None or not all(_can_normalize(call, result) for call in readers):
            continue
        if not effects.can_move(norm.steps[0], max(readers)):
            continue
        x, first = norm.x, min(readers)
        if not nodes.same_sizes(example(x).shape, example(result).shape):
            x = nodes.insert_method(first, x, "flatten", 0, -2)
        vectors = {"norm_weight": norm.weight, "norm_bias": norm.bias}
        keywords: dict[str, Any] = {
            name: nodes.insert_method(first, each, "flatten", 1) if example(each).ndim > 1 else each
            for name, each in vectors.items()
            if each is not None
        }
        keywords |= {"norm": norm.kind, "eps": norm.eps}
        keywords |= {"norm_offset": norm.offset} if norm.offset else {}
        for call in readers:
            calls.update(call, x=x)
            call.kwargs = {"dtype": example(result).dtype, **call.kwargs, **keywords}
            calls.note(call, f"{norm.kind}_prenorm")
        for step in reversed(norm.steps):
            graph.erase_node(step)


def _can_normalize(call: fx.Node, result: fx.Node) -> bool:
    """Whether a node is an FP8 call that only quantizes `result`, each token by itself."""
    if calls.NOTE not in call.meta or "norm" in call.kwargs:  # A call has room for one norm.
        return False
    besides_input = tree_leaves([list(call.args[1:]), dict(call.kwargs)])
    if any(operand is result for operand in besides_input):
        return False
    setting = Setting(
        scheme_on(gpu_of(example(result).device), str(call.kwargs.get("scheme", "rowwise")))
    )
    return (
        setting.input_format is not None
        and (not setting.has_tensor_scale or "input_scale" in call.kwargs)
        and not call.meta[calls.NOTE][0].experts
        and not any(map(nodes.needs_grad, [result, *call.users]))
    )


def norm_ending_at(result: fx.Node) -> NormMatch | None:
    """The norm of whole tokens that computes `result`, if nothing else uses its inner values."""
    norm = _match(result)
    if norm is None or not isinstance(norm.eps, float):
        return None
    if norm.weight in norm.steps or norm.bias in norm.steps:  # as in `n * n`
        return None
    inner = all(set(step.users) <= set(norm.steps) for step in norm.steps[:-1])
    values = [example(each) for each in (norm.x, *norm.steps, norm.weight, norm.bias) if each]
    ordinary = all(
        is_plain(v) and v.dtype in FLOATS and v.device == values[0].device for v in values
    )
    if not (inner and ordinary) or any(map(effects.written, norm.steps)):
        return None
    # A vector for all tokens, or [samples, 1, K] for each sample's own.
    tokens = example(norm.x).shape
    vectors = [example(each).shape for each in (norm.weight, norm.bias) if each is not None]
    shapes = [tokens[-1:], *([(tokens[0], 1, tokens[2])] if len(tokens) == 3 else [])]
    fits = any(all(nodes.same_sizes(each, shape) for each in vectors) for shape in shapes)
    return norm._replace(steps=sorted(norm.steps)) if fits else None


def _match(node: Any, depth: int = 0) -> NormMatch | None:
    """Walk back from a node: over a reshape, a bias, a weight and casts, to the norm itself."""
    if not isinstance(node, fx.Node) or not is_plain(example(node)) or depth > 6:
        return None
    name = name_of(node)
    operands: Any = node.args if len(node.args) == 2 and not node.kwargs else ()
    if name in ("rms_norm", "layer_norm"):
        return _call(node)
    if name in ("view", "reshape") and not depth:  # as GPT-2's linear flattens its input
        norm = _match(node.args[0], depth + 1) if node.args else None
        flat = norm and example(node).ndim == 2 <= example(norm.x).ndim
        same = flat and nodes.same_sizes(example(node).shape[-1:], example(node.args[0]).shape[-1:])
        return norm._replace(steps=[*norm.steps, node]) if norm and same else None
    if name in _CASTS and node.args and (norm := _match(node.args[0], depth + 1)):
        return norm._replace(steps=[*norm.steps, node])
    for inner, other in (operands, operands[::-1]) if operands and name in ("add", "mul") else ():
        if name == "mul" and (norm := _formula(inner, other)):
            return norm._replace(steps=[*norm.steps, node])
        norm = _match(inner, depth + 1) if isinstance(other, fx.Node) else None
        if norm and name == "add" and norm.weight and not norm.bias:
            return norm._replace(steps=[*norm.steps, node], bias=other)
        if norm and name == "mul" and not (norm.weight or norm.bias):
            scale = _one_plus(other)
            steps = [*norm.steps, node, *([other] if scale else [])]
            return norm._replace(steps=steps, weight=scale or other, offset=1.0 if scale else 0.0)
    return None


def _call(node: fx.Node) -> NormMatch | None:
    x, weight = argument(node, 0, "input"), argument(node, 2, "weight")
    shape = argument(node, 1, "normalized_shape")
    shape = example(shape) if isinstance(shape, fx.Node) else shape  # a slice of dynamic sizes
    if not isinstance(shape, Sequence) or len(shape) != 1:
        return None
    if name_of(node) == "rms_norm":
        eps = argument(node, 3, "eps")
        return NormMatch(
            "rms", x, [node], torch.finfo(torch.float32).eps if eps is None else eps, weight
        )
    return NormMatch(
        "layer", x, [node], argument(node, 4, "eps", 1e-5), weight, argument(node, 3, "bias")
    )


def _formula(x: Any, root: Any) -> NormMatch | None:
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
    others = [each for each in node.args if isinstance(each, fx.Node) or each != 1]
    is_sum = name_of(node) in ("add", "radd") and len(node.args) == 2 and not node.kwargs
    return node.all_input_nodes[0] if is_sum and len(others) == len(node.users) == 1 else None
