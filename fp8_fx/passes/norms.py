"""Fuse what follows a row-parallel layer's all-reduce into one kernel.

h = r + (all_reduce(fp8_fx.linear(x, ...)[0]) + b); y = rms_norm(h, w)
  ->   y, h = fp8_fx.add_rms_norm(all_reduce(fp8_fx.linear(x, ...)[0]), b, r, w)
"""

from torch import fx

from fp8_fx import ops
from fp8_fx.compat.graphs import is_plain
from fp8_fx.formats.format import FLOATS
from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.passes.prenorms import NormMatch, norm_ending_at

_LONGEST_NORM = 12  # nodes


def fuse_norms(graph: fx.Graph) -> None:
    sums = {call: total for call in calls.calls(graph) if (total := _all_reduce_of(call))}
    for call, total in sums.items():
        links = calls.regroupings(total)
        adds = [calls.sole_consumer(links)]
        addends = [calls.addend(links, adds[0])]
        if adds[0] is not None and addends[0] is not None and example(addends[0]).ndim == 1:
            rest = calls.regroupings(adds[0])
            adds.append(calls.sole_consumer(rest))
            addends.append(calls.addend(rest, adds[1]))
        bias, residual = [None, *addends][-2:]
        add = adds[-1]
        norm = None if add is None or residual is None else _norm_of(add)
        if add is None or norm is None or any(map(effects.written, filter(None, adds))):
            continue
        last, shape = norm.steps[-1], example(links[-1]).shape
        vectors = [example(each) for each in (bias, norm.weight) if each is not None]
        if (
            nodes.needs_grad(last)
            or norm.weight is add
            or not effects.can_move(total, last)
            or any(user < last for user in add.users if user not in norm.steps)
            or not all(nodes.same_sizes(example(each).shape, shape) for each in (residual, add))
            or not all(nodes.same_sizes(each.shape, shape[-1:]) for each in vectors)
            or not all(
                is_plain(each) and each.dtype in FLOATS for each in (*vectors, example(last))
            )
        ):
            continue
        values = [example(last), example(add)]
        fused = nodes.insert(
            last,
            ops.add_rms_norm,
            links[-1],
            bias,
            residual,
            norm.weight,
            norm.eps,
            values[0].dtype,
            values[1].dtype,
            call.kwargs.get("kernel", "auto"),
            value=values,
        )
        normed, new_residual = (nodes.insert_item(last, fused, index) for index in range(2))
        last.replace_all_uses_with(normed)
        for step in reversed(norm.steps):
            graph.erase_node(step)
        add.replace_all_uses_with(new_residual)
        spent = add.all_input_nodes
        graph.erase_node(add)
        for each in spent:
            nodes.drop_unused(each)
        calls.note(call, *["bias"] * (bias is not None), "residual", "rms_norm")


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
