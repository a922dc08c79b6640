"""Fuse what follows a row-parallel layer's all-reduce into one kernel.

h = r + (all_reduce(fp8_fx.linear(x, ...)[0]) + b); y = rms_norm(h, w)
  ->   y, h = fp8_fx.add_rms_norm(all_reduce(fp8_fx.linear(x, ...)[0]), b, r, w)
"""

from typing import NamedTuple

from torch import fx

from fp8_fx import ops
from fp8_fx.compat.graphs import is_plain
from fp8_fx.formats.format import FLOATS
from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.passes.norm_patterns import NormMatch, norm_ending_at

_LONGEST_NORM = 12  # nodes


class _Sum(NamedTuple):
    """`reduced + bias + residual`, which `add` completes."""

    reduced: fx.Node
    bias: fx.Node | None
    residual: fx.Node
    add: fx.Node


def fuse_norms(graph: fx.Graph) -> None:
    all_reduces = {call: node for call in calls.calls(graph) if (node := _all_reduce_of(call))}
    for call, all_reduce in all_reduces.items():
        total = _sum_after(all_reduce)
        norm = None if total is None else _norm_of(total.add)
        if total is None or norm is None or not _can_fuse(all_reduce, total, norm):
            continue
        _fuse(total, norm, str(call.kwargs.get("kernel", "auto")))
        if total.bias is not None:
            calls.note(call, "bias")
        calls.note(call, "residual", "rms_norm")


def _sum_after(all_reduce: fx.Node) -> _Sum | None:
    links = calls.regroupings(all_reduce)
    reduced, bias = links[-1], None
    add = calls.sole_consumer(links)
    addend = calls.addend(links, add)
    if add is not None and addend is not None and example(addend).ndim == 1:
        if effects.written(add):
            return None
        bias, links = addend, calls.regroupings(add)
        add = calls.sole_consumer(links)
        addend = calls.addend(links, add)
    if add is None or addend is None or effects.written(add):
        return None
    return _Sum(reduced, bias, addend, add)


def _can_fuse(all_reduce: fx.Node, total: _Sum, norm: NormMatch) -> bool:
    normed, shape = norm.steps[-1], example(total.reduced).shape
    if nodes.needs_grad(normed) or norm.weight is total.add:
        return False
    if not effects.can_move(all_reduce, normed):
        return False
    if any(user < normed for user in total.add.users if user not in norm.steps):
        return False  # It needs the sum before the fused kernel has made it.
    matrices = [example(total.residual), example(total.add)]
    vectors = [example(vector) for vector in (total.bias, norm.weight) if vector is not None]
    return (
        all(nodes.same_sizes(matrix.shape, shape) for matrix in matrices)
        and all(nodes.same_sizes(vector.shape, shape[-1:]) for vector in vectors)
        and all(is_plain(value) and value.dtype in FLOATS for value in (*vectors, example(normed)))
    )


def _fuse(total: _Sum, norm: NormMatch, kernel: str) -> None:
    normed, add, graph = norm.steps[-1], total.add, total.add.graph
    operands = (total.reduced, total.bias, total.residual, norm.weight)
    dtypes = (example(normed).dtype, example(add).dtype)
    results = [example(normed), example(add)]
    fused = nodes.insert(
        normed, ops.add_rms_norm, *operands, norm.eps, *dtypes, kernel, value=results
    )
    new_normed = nodes.insert_item(normed, fused, 0)
    new_residual = nodes.insert_item(normed, fused, 1)
    normed.replace_all_uses_with(new_normed)
    for step in reversed(norm.steps):
        graph.erase_node(step)
    add.replace_all_uses_with(new_residual)
    addends = add.all_input_nodes
    graph.erase_node(add)
    for addend in addends:
        nodes.drop_unused(addend)


def _all_reduce_of(call: fx.Node) -> fx.Node | None:
    """The sum over ranks of a call's output. One that is made in place becomes functional."""
    links = calls.chain(call)
    if not links or not links[-1].users or nodes.needs_grad(links[-1]):
        return None
    partial = links[-1]
    reduce, *later = sorted(partial.users)
    total = _next(reduce, "_c10d_functional::wait_tensor")
    if total is None or name_of(reduce) != "_c10d_functional::all_reduce":
        return None
    if later and name_of(later[0]) == "copy_" and later[0].args == (partial, total):
        partial.replace_all_uses_with(total, lambda user: user is not reduce)
        nodes.replace(later[0], total)
    return total


def _next(node: fx.Node | None, *names: str) -> fx.Node | None:
    """The only user of `node`, if it is one of `names`."""
    users = list(node.users) if node is not None else []
    return users[0] if len(users) == 1 and name_of(users[0]) in names else None


def _norm_of(source: fx.Node) -> NormMatch | None:
    """The plain RMSNorm of `source` that follows it, with as many of its steps as there are."""
    found, reached = None, {source}
    waiting = set(source.users)
    while waiting and len(reached) <= _LONGEST_NORM:
        reached.add(node := min(waiting))
        waiting = (waiting | set(node.users)) - reached
        norm = norm_ending_at(node)
        plain = norm and norm.kind == "rms" and not (norm.bias or norm.offset)
        if norm and plain and norm.x is source and name_of(node) not in ("view", "reshape"):
            found = norm
    return found
