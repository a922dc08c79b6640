"""Replace matched products with the FP8 op.

y = linear(x, w, b)   ->   y = fp8_fx.linear(x, [w_codes], [w_scale], [b], [None])[0]
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fp8_fx import ops, torch_internals
from fp8_fx.passes import nodes
from fp8_fx.passes.calls import NOTE, Note
from fp8_fx.passes.match import Match, survey
from fp8_fx.schemes import Setting
from fp8_fx.weights.packing import Window
from fp8_fx.weights.tensor import FP8Weight


def replace_linears(
    module: fx.GraphModule, settings: Mapping[int, Setting], kernel: str
) -> list[tuple[int, Window]]:
    """Return the weights whose codes and scale are now inputs, in order, after the old ones."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(inputs)}
    added: dict[tuple[int, Window], list[fx.Node]] = {}
    matches = [match for match in survey(module).matches if positions[match.source] in settings]
    replaced: dict[fx.Node, fx.Node] = {}  # One match's result may be the next one's input.
    for match in matches:
        position = positions[match.source]
        if (position, match.window) not in added:
            for suffix in ("codes", "scale"):
                with graph.inserting_after(inputs[-1]):
                    inputs.append(graph.placeholder(f"{match.source.name}_{suffix}"))
                inputs[-1].target = inputs[-1].name
                torch_internals.make_static(inputs[-1])
            added[position, match.window] = inputs[-2:]
        codes, scale = added[position, match.window]
        x, bias = (replaced.get(each, each) for each in (match.x, match.bias))  # type: ignore[arg-type]
        call = nodes.insert(
            match.node, ops.linear, x, [codes], [scale], [bias], [_for_gradient(match)],
            value=[nodes.example(match.node)], **_keywords(match, settings[position], kernel),
        )  # fmt: skip
        call.meta[NOTE] = [Note(position, ["bias"] if bias else [])]
        replaced[match.node] = nodes.insert_item(match.node, call, 0)
        nodes.replace(match.node, replaced[match.node])
        _drop_unused_views(match.operand)
    return list(added)


def _keywords(match: Match, setting: Setting, kernel: str) -> dict[str, Any]:
    """Only what differs from the op's defaults, so that the graph stays readable."""
    defaults = dataclasses.asdict(Setting())
    keywords = {k: v for k, v in dataclasses.asdict(setting).items() if v != defaults[k]}
    if kernel != "auto":
        keywords["kernel"] = kernel
    dtype: torch.dtype = nodes.example(match.node).dtype
    if dtype != nodes.example(match.x).dtype:
        keywords["dtype"] = dtype
    return keywords


def _for_gradient(match: Match) -> fx.Node | None:
    """The unquantized weight as [outputs, inputs], if a backward pass may want it."""
    weight = nodes.example(match.operand)
    if not nodes.needs_grad(match.node) or isinstance(weight, FP8Weight):
        return None
    if not match.flipped:
        return match.operand
    with weight.fake_mode:
        return nodes.insert(match.node, "t", match.operand, value=weight.t())


def _drop_unused_views(node: fx.Node) -> None:
    """So that the original weight is not even passed to the compiled graph."""
    while node.op != "placeholder" and not node.users and node.all_input_nodes:
        source = node.all_input_nodes[0]
        node.graph.erase_node(node)
        node = source
