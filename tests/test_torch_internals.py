"""What the package assumes of PyTorch's private APIs. Start here when a new release fails.

Lowering, options and the tensor subclass hooks are tested where they are used.
"""

import pytest
import torch
from torch import nn

from fp8_fx import torch_internals
from tests.helpers import Layer, mlp


def trace(model, *inputs, **arguments):
    """Dynamo's graph, with what could be learnt while the backend was being called."""
    seen = {}

    def backend(module, examples, **_):
        seen.setdefault("graph", torch_internals.copy_graph(module))
        seen.setdefault("break", torch_internals.graph_break(module))
        seen["calls"] = list(torch_internals.compiled_calls())
        torch_internals.replace_backend_options({"replaced": True})
        return module.forward

    seen["fast"] = torch.compile(model, backend=backend, **arguments)
    seen["fast"](*inputs)
    return seen


def test_marking_copies_nothing_and_any_write_clears_it():
    weight = torch.ones(4)
    address = weight.data_ptr()
    assert torch_internals.mark_unwritten(weight)
    assert weight.sum() == 4 and torch_internals.is_unwritten(weight)
    weight.data += 1
    assert not torch_internals.is_unwritten(weight) and weight.data_ptr() == address
    assert torch_internals.version(weight) == 0 and torch_internals.version(weight.add_(1)) == 1


def test_operators():
    aten = torch.ops.aten
    names = [
        torch_internals.operator_name(op)
        for op in (aten.mm, aten.mm.default, torch.ops.fp8_fx.linear, torch.mm)
    ]
    assert names == ["mm", "mm", "fp8_fx::linear", None]
    assert [torch_internals.schema_writes(op) for op in (aten.add_, aten.add.out, aten.add)] == [
        True,
        True,
        False,
    ]
    assert torch_internals.is_higher_order(torch.ops.higher_order.cond)


def test_a_copied_graph_keeps_sources_static_marks_and_examples():
    graph = trace(mlp(4, 2), torch.ones(3, 4), dynamic=True)["graph"].graph
    inputs = graph.find_nodes(op="placeholder")
    static = [torch_internals.source_of(node) for node in inputs if torch_internals.is_static(node)]
    assert [source.rpartition("[")[2] for source in static] == ["'weight']", "'bias']"]
    (x,) = (
        v
        for node in inputs
        if torch_internals.is_plain(v := node.meta["example_value"])
        and not isinstance(v, nn.Parameter)
    )
    assert isinstance(x.shape[0], torch.SymInt) and torch_internals.size_hint(x.shape[0]) == 3


@pytest.mark.parametrize("method", [False, True])
def test_the_compiled_call_and_its_options_can_be_found(method):
    model, x = Layer(lambda m, x: x + 1), torch.ones(3, 4)
    seen = trace(model.forward if method else model, x, options={"ours": 1})
    ((_, arguments, _),) = seen["calls"]
    assert arguments[0] is x
    assert torch_internals.uncompiled(seen["fast"]) == (model.forward if method else model)
    assert torch_internals.compile_arguments(seen["fast"]) == {"options": {"replaced": True}}


def test_graph_breaks_have_a_source_line():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    assert trace(function, torch.ones(2))["break"][1].line == "torch._dynamo.graph_break()"


def test_what_a_late_compile_assumes_about_sizes_is_checked():
    graph = trace(lambda x: x * 2, torch.ones(5), dynamic=True)["graph"].graph
    examples = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    late = torch_internals.LateTracing(examples)
    with late.context():
        assert late.assumptions() is None
        assert examples[0] < 100
    assert [late.assumptions()([size, None]) for size in (99, 100)] == [True, False]


def test_scratch_caches_leave_compiled_code_as_it_was():
    def broken(m, x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    model, graphs = Layer(broken), []

    def backend(module, examples):
        graphs.append([getattr(each, "shape", "size") for each in examples])
        return module.forward

    def compile_aside():
        fast = torch.compile(model, backend=backend)
        with torch_internals.scratch_caches():
            for size in (3, 4):
                fast(torch.ones(size))
        assert len(graphs) == 4
        graphs.clear()

    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        compile_aside()
        fast = torch.compile(model, backend=backend)
        fast(torch.ones(3))
        assert graphs == [[(3,)], [(3,)]]
        graphs.clear()
        compile_aside()
        fast(torch.ones(3))
        assert not graphs
        fast(torch.ones(3, dtype=torch.float64))
        assert graphs == [[(3,)], [(3,)]]
