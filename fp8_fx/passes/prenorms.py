"""Fuse the norm before a linear into its quantizer, which reads whole tokens anyway.

y = fp8_fx.linear(rms_norm(x, w), ...)   ->   y = fp8_fx.linear(x, ..., norm="rms", norm_weight=w)

It knows RMSNorm and LayerNorm, the latter also with a diffusion model's `* (1 + scale) + shift`.
"""

from typing import Any

from torch import fx

from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.nodes import example
from fp8_fx.passes.norm_patterns import norm_ending_at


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
        keywords: dict[str, Any] = {}
        for name, vector in (("norm_weight", norm.weight), ("norm_bias", norm.bias)):
            if vector is not None and example(vector).ndim > 1:  # [samples, 1, K]
                keywords[name] = nodes.insert_method(first, vector, "flatten", 1)
            elif vector is not None:
                keywords[name] = vector
        keywords |= {"norm": norm.kind, "eps": norm.eps}
        if norm.offset:
            keywords["norm_offset"] = norm.offset
        for call in readers:
            calls.update(call, x=x)
            call.kwargs = {"dtype": example(result).dtype, **call.kwargs, **keywords}
            calls.note(call, f"{norm.kind}_prenorm")
        for step in reversed(norm.steps):
            graph.erase_node(step)


def _can_normalize(call: fx.Node, result: fx.Node) -> bool:
    """Whether a node is a call of ours that only quantizes `result`, each token by itself."""
    if calls.NOTE not in call.meta or "norm" in call.kwargs:  # A call has room for one norm.
        return False
    besides_input = tree_leaves([list(call.args[1:]), dict(call.kwargs)])
    if any(operand is result for operand in besides_input):
        return False
    setting = Setting(scheme_on(gpu_of(example(result).device), calls.scheme_of(call)))
    return (
        setting.input_format is not None
        and (not setting.has_tensor_scale or "input_scale" in call.kwargs)
        and not calls.experts_of(call)
        and not any(map(nodes.needs_grad, [result, *call.users]))
    )
