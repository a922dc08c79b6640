"""Every private PyTorch API that the package uses. Each has a test."""

import contextlib
import functools
import gc
import inspect
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, pgo, register_backend
from torch._dynamo.convert_frame import compile_lock, input_codes, register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.source import SyntheticLocalSource
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "compile_lock",
    "register_backend",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map_only",
]

scaled_mm = torch._scaled_mm
keep_gpu_busy = torch.cuda._sleep
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
outside_tracing = _disable_current_modes

# Noticing writes

is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_unwritten(tensor: Tensor) -> bool:
    """Make the storage copy-on-write. Returns False for memory that PyTorch does not own.

    The clone is dropped at once, so the next write clears the mark and copies nothing.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    storage = tensor.untyped_storage()
    storage.resize_ = functools.partial(_resize_unmarked, weakref.ref(storage))  # type: ignore[method-assign]
    return True


def _resize_unmarked(reference: Any, size: int) -> torch.UntypedStorage:
    """Offloading resizes storages, and torch 2.13 corrupts one that is resized while marked."""
    storage = reference()
    storage.data_ptr()  # This counts as a write, and clears the mark.
    return torch.UntypedStorage.resize_(storage, size)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


# Reading Dynamo's graphs


def operator_name(target: Any) -> str | None:
    """The name of an ATen op, or "namespace::name" for a custom one."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return target._qualified_op_name.removeprefix("aten::")
    return None


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def schema_writes(target: Any) -> bool:
    """Whether an op declares that it writes to an argument."""
    if isinstance(target, OpOverloadPacket):
        return all(schema_writes(getattr(target, each)) for each in target.overloads())
    return isinstance(target, OpOverload) and target._schema.is_mutable


@functools.cache
def written_arguments(name: str) -> frozenset[int | str] | None:
    """The positions and keywords of the tensors that any overload of an operator writes to.

    `name` is as `operator_name` gives it. None if there is no such operator.
    """
    schemas = torch._C._jit_get_schemas_for_operator(name if "::" in name else f"aten::{name}")
    places = frozenset(
        argument.name if argument.kwarg_only else position
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and "Tensor" in str(argument.type)
    )
    # Batch and instance norms update their statistics, and their schemas do not say so.
    hides_writes = any("running_mean" in str(schema) for schema in schemas)
    return places if schemas and not hides_writes else None


def is_plain(example: Any) -> bool:
    """Whether an example value stands for an ordinary dense tensor."""
    return (
        isinstance(example, FakeTensor)
        and example.layout == torch.strided
        and not example.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(example)
    )


def size_hint(size: int | torch.SymInt) -> int:
    """A size's value in the call that was traced. Adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_static(placeholder: fx.Node) -> bool:
    """Parameters and buffers: inputs that CUDA graphs read in place."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def make_static(placeholder: fx.Node) -> None:
    placeholder._dynamo_source = SyntheticLocalSource(placeholder.name)  # type: ignore[attr-defined]
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def source_of(placeholder: fx.Node) -> str:
    """How the traced frame reaches an input, such as `L['self']._modules['fc']`."""
    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    return source.name if source else placeholder.name


def copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that keeps its static inputs and holds no real tensor."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta.pop("grapharg", None)
        if node.op == "placeholder":
            copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    result = fx.GraphModule(module, graph)
    result.meta.update(module.meta)
    result._param_name_to_source = module._param_name_to_source
    return result


def graph_break(graph: Any) -> tuple[str, Any] | None:
    """The reason and the innermost user frame, if a graph break ended this graph."""
    why: Any = getattr(graph, "compile_subgraph_reason", None)
    return (why.reason, why.user_stack[-1]) if why and why.graph_break and why.user_stack else None


def watch_graph_breaks(notify: Callable[[tuple[str, Any], Any, dict[str, Any]], None]) -> None:
    """Call `notify(graph_break, backend, its keyword arguments)` on each break.

    This includes the breaks that end an empty graph, of which no backend hears.
    """

    def hook(code: CodeType, new_code: CodeType) -> None:
        traced = sys._getframe(1).f_locals.get("tracer_output")
        ending = graph_break(getattr(traced, "output_graph", None))
        if ending and (wrapper := _running_backend()):
            notify(ending, wrapper.compiler_fn, wrapper.kwargs)

    register_bytecode_hook(hook)


def watch_recompile_limit(notify: Callable[[CodeType, Any, dict[str, Any]], None]) -> None:
    """Call `notify(code, backend, its keyword arguments)` when Dynamo gives up on some code."""
    check = convert_frame.exceeds_recompile_limit

    def checked(*args: Any, **kwargs: Any) -> tuple[bool, str]:
        exceeded, kind = check(*args, **kwargs)
        if exceeded and (wrapper := _running_backend()):
            notify(sys._getframe(1).f_locals["code"], wrapper.compiler_fn, wrapper.kwargs)
        return exceeded, kind

    convert_frame.exceeds_recompile_limit = checked


def _running_backend() -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "compile_wrapper":
            return _backend_wrapper(frame.f_locals.get("self"))
    return None


# Several ranks


def collectives() -> tuple[Any, Any]:
    """The functional all-reduce and its wait, as Dynamo's graphs spell them."""
    return torch.ops._c10d_functional.all_reduce, torch.ops._c10d_functional.wait_tensor


def is_under_fsdp(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


# Finding what was compiled


class CompiledCall(NamedTuple):
    function: Any
    arguments: list[Any]
    notes: dict[str, Any]  # for the caller to fill; it lasts as long as the call


def compiled_calls() -> Iterator[CompiledCall]:
    """The `torch.compile`d callables that are running on this thread, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "compile_wrapper":
            local = frame.f_locals
            arguments = [*local["args"], *local["kwargs"].values()]
            yield CompiledCall(local["fn"], arguments, local.setdefault("fp8_fx_notes", {}))


def replace_backend_options(options: dict[str, Any]) -> None:
    """Swap the options that `torch.compile` holds for the backend that it is now calling."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch._TorchCompileWrapper.__call__.__code__:
            frame.f_locals["self"].kwargs["options"] = options
            return


def uncompiled(target: Any) -> Any:
    """The module or function that was given to `torch.compile`."""
    while True:
        if isinstance(target, OptimizedModule):
            target = target._orig_mod
        elif not isinstance(target, nn.Module) and hasattr(target, "_torchdynamo_orig_callable"):
            target = target._torchdynamo_orig_callable
        else:
            return target


def is_compiled(module: nn.Module) -> bool:
    """Whether a module, or its `forward`, has been compiled in place."""
    forward = vars(module).get("forward")
    return module._compiled_call_impl is not None or uncompiled(forward) is not forward


def compile_arguments(compiled: Any) -> dict[str, Any] | None:
    """The keyword arguments that `torch.compile` passes to the backend of its result."""
    wrapper = _backend_wrapper(_context_of(compiled))
    return wrapper and wrapper.kwargs


def backend_of(compiled: Any) -> Any:
    """The backend function of a result of `torch.compile`. None for Inductor."""
    wrapper = _backend_wrapper(_context_of(compiled))
    return wrapper and wrapper.compiler_fn


def _context_of(compiled: Any) -> Any:
    if isinstance(compiled, OptimizedModule):
        return compiled.dynamo_ctx
    if inspect.isfunction(compiled) and compiled.__code__.co_name == "compile_wrapper":
        return inspect.getclosurevars(compiled).nonlocals["self"]
    return None


def _backend_wrapper(context: Any) -> Any:
    link = getattr(context, "callback", None)
    while link is not None and not isinstance(link, torch._TorchCompileWrapper):
        link = getattr(link, "_torchdynamo_orig_backend", None)
    return link


def plain_name(name: str) -> str:
    """A module name without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


@contextlib.contextmanager
def scratch_caches() -> Iterator[None]:
    """Let Dynamo compile without reading or changing what it knows of any function.

    Its caches, recompile counts and decisions to skip hang on code objects. So functions that have
    been compiled run on copies of their code meanwhile, and all others are forgotten afterwards.
    """

    def duplicate(code: Any) -> Any:
        if not isinstance(code, CodeType):
            return code
        return code.replace(co_consts=tuple(map(duplicate, code.co_consts)))

    with compile_lock:
        known = [reference() for reference in input_codes.seen]
        cached = {id(code): code for code in known if code and _debug_get_cache_entry_list(code)}
        holders = filter(inspect.isfunction, gc.get_referrers(*cached.values()) if cached else ())
        originals = {each: each.__code__ for each in holders if id(each.__code__) in cached}
        for function, code in originals.items():
            function.__code__ = duplicate(code)
        # Sizes seen here would make the same sizes dynamic in a later compile.
        sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
        try:
            yield
        finally:
            pgo._CODE_STATE = sizes_seen
            added = [reference() for reference in input_codes.seen[len(known) :]]
            del input_codes.seen[len(known) :]
            for code in filter(None, added):
                reset_code(code)
                input_codes.seen_ids.remove(id(code))
            for function, code in originals.items():
                function.__code__ = code


# Lowering


def inductor_options(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def inductor_option_names() -> list[str]:
    return torch._inductor.list_options()


def inductor(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=options)


def cache_tag(tag: str) -> Any:
    """A context in which `tag` is part of every compile cache's key."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {tag}")


def as_static_example(tensor: Tensor) -> Tensor:
    return TracingContext.get().fake_mode.from_tensor(tensor, static_shapes=True)  # type: ignore[union-attr]


def fake_mode_of(examples: Sequence[Any]) -> Any:
    """The mode that Dynamo traced with, which is not the one it leaves for the backend."""
    with tracing(None):
        return detect_fake_mode(examples)


class LateTracing:
    """Compiles for a graph after Dynamo has finished with it and has fixed its guards."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self.examples = examples
        self.mode = fake_mode_of(examples)
        self.guarded: int | None = None

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        shapes = self.mode.shape_env
        if self.guarded is None:
            self.guarded = len(shapes.guards)
        frozen, shapes.frozen = shapes.frozen, False
        try:
            with tracing(TracingContext(self.mode)):
                yield
        finally:
            shapes.frozen = frozen

    def assumptions(self) -> Callable[[Sequence[Any]], bool] | None:
        """A test of the graph's inputs for what late compiles assumed about sizes, if anything."""
        shapes = self.mode.shape_env
        added = shapes.guards[self.guarded :]
        if not added:
            return None
        # Dynamo passes every free size as an input of its own.
        at = [i for i, each in enumerate(self.examples) if isinstance(each, torch.SymInt)]
        symbols = [self.examples[i].node._expr for i in at]
        return lambda inputs: all(
            guard.expr.subs({s: inputs[i] for s, i in zip(symbols, at, strict=True)}) == True  # noqa: E712
            for guard in added
        )
