"""Compiling a graph with Inductor."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext, tracing

from fp8_fx.compat.graphs import fake_mode_of

__all__ = ["compile_lock"]


def mode_options(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def option_names() -> list[str]:
    return torch._inductor.list_options()


def lower(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=options)


def cache_tag(tag: str) -> contextlib.AbstractContextManager[None]:
    """A context in which `tag` is part of every compile cache's key."""
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {tag}")


def as_static_example(tensor: Tensor) -> Tensor:
    return TracingContext.get().fake_mode.from_tensor(tensor, static_shapes=True)  # type: ignore[union-attr]


class LateTracing:
    """Compiles for a graph after Dynamo has finished with it and has fixed its guards."""

    def __init__(self, examples: Sequence[object]) -> None:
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

    def assumptions(self) -> Callable[[Sequence[object]], bool] | None:
        """A test of the graph's inputs for what late compiles assumed about sizes, if anything."""
        shapes = self.mode.shape_env
        added = shapes.guards[self.guarded :]
        if not added:
            return None
        # Dynamo passes every free size as an input of its own.
        symbols = {
            position: example.node._expr
            for position, example in enumerate(self.examples)
            if isinstance(example, torch.SymInt)
        }

        def hold(inputs: Sequence[object]) -> bool:
            sizes = {symbol: inputs[position] for position, symbol in symbols.items()}
            return all(guard.expr.subs(sizes) is sympy.true for guard in added)

        return hold


@functools.cache
def source_hash(folder: str = "") -> str:
    """Changes with the package's code, or a folder's, and so retires what was cached."""
    files = sorted((Path(__file__).parents[1] / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
