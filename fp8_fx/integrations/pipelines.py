"""The pipelines of diffusers and transformers, which hold models and are none."""

import contextlib
import functools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_fx.accuracy.batches import Batch, Spool, read_batches
from fp8_fx.compat.dynamo import uncompiled

_DENOISER = re.compile(r"(.*_)?(transformer|unet)(_.*)?|prior")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    host = sys.modules.get(module)
    return host is not None and isinstance(value, getattr(host, class_name))


def is_diffusion_pipeline(value: object) -> bool:
    return _is_instance(value, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline")


def is_pipeline(value: object) -> bool:
    is_of_transformers = _is_instance(value, "transformers.pipelines.base", "Pipeline")
    return is_of_transformers or is_diffusion_pipeline(value)


def is_denoiser(component: str) -> bool:
    return _DENOISER.fullmatch(component) is not None


def models_in(target: Any, every: bool = False) -> list[nn.Module]:
    """A module itself, or a pipeline's model or denoisers. `every` adds the other components."""
    if isinstance(target, nn.Module):
        return [target]
    if is_pipeline(target) and not is_diffusion_pipeline(target):
        return [target.model]
    components = getattr(target, "components", {}).items()
    parts = [part for name, part in components if every or is_denoiser(name)]
    found = [part for part in parts if isinstance(part, nn.Module)]
    if not found:
        raise TypeError(
            f"A {type(target).__name__} is neither a module nor a pipeline with a transformer or "
            "a unet. Pass the module itself."
        )
    return found


@contextlib.contextmanager
def recorded_steps(pipeline: Any, calls: Iterable[object]) -> Iterator[list[Spool]]:
    """Run a diffusers pipeline, and give the inputs of each of `models_in` it at every step."""
    if not is_diffusion_pipeline(pipeline):
        raise TypeError("To calibrate this pipeline, pass its model and batches of its inputs.")
    if not isinstance(calls, str | Mapping):
        calls = [(call,) if isinstance(call, str) else call for call in calls]
    with contextlib.ExitStack() as folders:
        spools = []
        with contextlib.ExitStack() as hooks:
            for denoiser in models_in(pipeline):
                folder = folders.enter_context(tempfile.TemporaryDirectory(prefix="fp8_fx-"))
                spools.append(spool := Spool(Path(folder)))
                record = functools.partial(_record, spool)
                hook = uncompiled(denoiser).register_forward_pre_hook(record, with_kwargs=True)
                hooks.enter_context(hook)
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            with torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
                for call in read_batches(calls, "Denoising"):
                    call.run(pipeline)
        yield spools


def _record(spool: Spool, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    spool.append(Batch(args, kwargs))
