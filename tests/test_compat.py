"""What the package assumes of PyTorch's private APIs. Start here when a new release fails.

Lowering, options, moves, TorchScript, sharding and the tensor subclass hooks are tested where they
are used.
"""

import copy
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.compat import dynamo
from fp8_fx.compat.dynamo import (
    compile_arguments,
    compiled_calls,
    replace_backend_options,
    uncompiled,
)
from fp8_fx.compat.graphs import (
    copy_graph,
    graph_break_of,
    is_plain,
    is_static,
    path_of,
    size_hint,
)
from fp8_fx.compat.higher_order import is_higher_order
from fp8_fx.compat.inductor import LateTracing
from fp8_fx.compat.modules import has_load_hook
from fp8_fx.compat.tensors import (
    allocator,
    is_unwritten,
    mark_unwritten,
    operator_name,
    schema_writes,
    version,
)
from tests.helpers import Layer, mlp


def trace(model, *inputs, **arguments):
    """Dynamo's graph, with what could be learnt while the backend was being called."""
    seen = {}

    def backend(module, examples, **_):
        seen.setdefault("graph", copy_graph(module))
        seen.setdefault("break", graph_break_of(module))
        seen["calls"] = list(compiled_calls())
        replace_backend_options({"replaced": True})
        return module.forward

    seen["fast"] = torch.compile(model, backend=backend, **arguments)
    seen["fast"](*inputs)
    return seen


def test_marking_copies_nothing_and_any_write_clears_it():
    weight = torch.ones(4)
    address = weight.data_ptr()
    assert mark_unwritten(weight)
    assert weight.sum() == 4 and is_unwritten(weight)
    weight.data += 1
    assert not is_unwritten(weight) and weight.data_ptr() == address
    assert version(weight) == 0 and version(weight.add_(1)) == 1


def test_a_load_hook_is_found_also_in_a_copy():
    model = mlp(4, 2)
    assert not has_load_hook(model, print)
    model.register_load_state_dict_pre_hook(print)
    assert has_load_hook(model, print) and has_load_hook(copy.deepcopy(model), print)


def test_operators():
    aten = torch.ops.aten
    names = [
        operator_name(op) for op in (aten.mm, aten.mm.default, torch.ops.fp8_fx.linear, torch.mm)
    ]
    assert names == ["mm", "mm", "fp8_fx::linear", None]
    assert [schema_writes(op) for op in (aten.add_, aten.add.out, aten.add)] == [
        True,
        True,
        False,
    ]
    assert is_higher_order(torch.ops.higher_order.cond)


def test_a_copied_graph_keeps_sources_static_marks_and_examples():
    graph = trace(mlp(4, 2), torch.ones(3, 4), dynamic=True)["graph"].graph
    inputs = graph.find_nodes(op="placeholder")
    static = [path_of(node) for node in inputs if is_static(node)]
    assert [path[-2:] for path in static] == [("0", "weight"), ("0", "bias")]
    (x,) = (
        v
        for node in inputs
        if is_plain(v := node.meta["example_value"]) and not isinstance(v, nn.Parameter)
    )
    assert isinstance(x.shape[0], torch.SymInt) and size_hint(x.shape[0]) == 3


@pytest.mark.parametrize("method", [False, True])
def test_the_compiled_call_and_its_options_can_be_found(method):
    model, x = Layer(lambda m, x: x + 1), torch.ones(3, 4)
    seen = trace(model.forward if method else model, x, options={"ours": 1})
    ((_, arguments, *_),) = seen["calls"]
    assert arguments[0] is x
    assert uncompiled(seen["fast"]) == (model.forward if method else model)
    assert compile_arguments(seen["fast"]) == {"options": {"replaced": True}}


def test_graph_breaks_have_a_source_line():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    assert trace(function, torch.ones(2))["break"][1].line == "torch._dynamo.graph_break()"


def test_what_a_late_compile_assumes_about_sizes_is_checked():
    graph = trace(lambda x: x * 2, torch.ones(5), dynamic=True)["graph"].graph
    examples = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    late = LateTracing(examples)
    with late.context():
        assert late.assumptions() is None
        assert examples[0] < 100
    assert [late.assumptions()([size, None]) for size in (99, 100)] == [True, False]


def test_a_renamed_wrapper_is_an_error_and_never_another_recipe(monkeypatch):
    monkeypatch.setattr(dynamo, "_WRAPPER", "renamed")
    fast = torch.compile(fp8_fx.configure(mlp(4, 2), {"0": None}), backend="fp8_fx")
    with pytest.raises(RuntimeError, match=f"on torch {re.escape(torch.__version__)}"):
        fast(torch.ones(3, 4))


IMPORT_ALONE = """
import sys, torch
from torch._dynamo import convert_frame
hooks = lambda: (len(convert_frame._bytecode_hooks), convert_frame.exceeds_recompile_limit)
before = hooks()
import fp8_fx
fp8_fx.quantize_(torch.nn.Linear(4, 4))
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
assert hooks() == before and not {"transformers", "diffusers"} & set(sys.modules)
"""


@pytest.mark.thorough
def test_importing_the_package_hooks_nothing():
    subprocess.run([sys.executable, "-c", IMPORT_ALONE], check=True)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_direct_allocator(device):
    tensor = allocator(device)((2, 3), (3, 1), torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.bfloat16, device)
    assert tensor.is_contiguous() and hasattr(torch._C._dynamo.guards, "_empty_strided_cuda")
