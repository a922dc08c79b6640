"""The public functions."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from fp8_fx.accuracy import explanation, suggestion
from fp8_fx.accuracy.batches import Batch
from fp8_fx.accuracy.calibration import calibrated
from fp8_fx.compat.dynamo import register_backend
from fp8_fx.integrations.containers import denoisers, is_pipeline
from fp8_fx.integrations.methods import adapt
from fp8_fx.model import catalog
from fp8_fx.model.recipe import RecipeLike
from fp8_fx.model.records import forget
from fp8_fx.reporting.gathering import gather
from fp8_fx.reporting.report import Report
from fp8_fx.weights.codes import guard
from fp8_fx.weights.convert import WeightQuantizer, quantize_in_place, requantize, warn_of_leftovers

Model = TypeVar("Model", bound=nn.Module)


def configure(model: Model, recipe: RecipeLike = None) -> Model:
    """Attach a recipe to a model, so that any part that is compiled or loaded later follows it.

    Args:
        model: The whole model, whose module names the recipe's keys match.
        recipe: A recipe dict or a scheme's name. None means `rowwise`.

    Returns:
        `model`, with its weights as they were.

    Raises:
        ValueError: A key matches no module, or a scheme or a field is unknown.
        TypeError: `recipe` is neither a dict nor a text.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
        >>> fast = torch.compile(fp8_fx.configure(model, {"1": None}), backend="fp8_fx")
        >>> y = fast(torch.randn(4, 64))
        >>> [layer.scheme for layer in fp8_fx.report(fast).layers.values()]
        ['rowwise', None]
    """
    catalog.attach(model, recipe)
    guard(model)
    forget(model)
    return model


def quantize_(
    model: Model,
    recipe: RecipeLike = None,
    calibration: Iterable[object] | None = None,
    *,
    method: Literal["gptq"] | None = None,
) -> Model:
    """Quantize the linears' weights in place, and free the originals.

    The layers then run quantized whether or not the model is compiled.

    Args:
        model: A module, or a diffusers pipeline, whose denoisers are converted.
        recipe: A recipe dict or a scheme's name. None follows `configure`, or else is `rowwise`.
        calibration: Batches of typical inputs, to which scales and biases are fitted. A batch is
            a tensor, a tuple of arguments or a dict of keyword arguments.
        method: "gptq" fits the codes too, and adds no bias to a layer that has none.

    Returns:
        `model`.

    Raises:
        ValueError: The recipe does not fit the model, a weight is on the meta device, or `method`
            is unknown or has no `calibration`.
        TypeError: A batch has another form, or a pipeline is given `calibration`.

    Example:
        >>> layer = fp8_fx.quantize_(nn.Linear(64, 8), "int8", calibration=[torch.randn(32, 64)])
        >>> layer.weight
        FP8Weight(int8, [8, 64], torch.float32, cpu)
    """
    if method not in (None, "gptq"):
        raise ValueError(f"method is 'gptq', or None for the default, not {method!r}.")
    if method is not None and calibration is None:
        raise ValueError("method='gptq' needs typical inputs. Pass calibration=batches.")
    if not isinstance(model, nn.Module):
        if calibration is not None:
            raise TypeError("Calibration takes a pipeline's denoiser, and that module's inputs.")
        for denoiser in denoisers(model):
            quantize_(denoiser, recipe)
        return model
    if calibration is None:
        _convert(model, recipe, None)
    else:
        with calibrated(model, recipe, calibration, gptq=method == "gptq") as quantizer:
            _convert(model, recipe, quantizer)
    warn_of_leftovers(catalog.Catalog({"": model}))
    return model


def _convert(model: nn.Module, recipe: RecipeLike, quantizer: WeightQuantizer | None) -> None:
    if recipe is not None:
        catalog.attach(model, recipe)
    forget(model)
    with torch.inference_mode(False):  # Inference tensors could not be saved for backward.
        quantize_in_place(catalog.Catalog({"": model}), quantizer)
    adapt(model)


def refresh(model: nn.Module) -> None:
    """Quantize again the copies that compiled graphs keep of a model's ordinary weights.

    Calls notice most writes by themselves. This is for a write that PyTorch cannot see, and for
    one before the replay of a CUDA graph that you captured.

    Args:
        model: A compiled model, or the module that was compiled.

    Example:
        >>> layer = nn.Linear(64, 8, bias=False)
        >>> values = layer.weight.detach().numpy()
        >>> fast = torch.compile(layer, backend="fp8_fx")
        >>> y = fast(torch.ones(1, 64))
        >>> values[:] = 0  # PyTorch does not see this.
        >>> fp8_fx.refresh(layer)
        >>> bool(fast(torch.ones(1, 64)).any())
        False
    """
    requantize(model)


def report(compiled: object) -> Report:
    """What runs quantized, what does not, and why.

    Args:
        compiled: A compiled or converted model, a compiled function, or a diffusers pipeline.
            Call it first: the report goes by what has run.

    Returns:
        A `Report`. Print it, or end a notebook's cell with it.

    Raises:
        TypeError: `compiled` is none of those, or a pipeline with several denoisers.

    Example:
        >>> fast = torch.compile(nn.Sequential(nn.Linear(64, 64), nn.GELU()), backend="fp8_fx")
        >>> with torch.no_grad():
        ...     y = fast(torch.randn(4, 64))
        >>> fp8_fx.report(fast).layers["0"].fused
        ('bias', 'gelu')
    """
    if is_pipeline(compiled):
        compiled, *others = denoisers(compiled)
        if others:
            raise TypeError("This pipeline has several denoisers. Pass one of them.")
    return gather(compiled)


def explain(model: nn.Module, recipe: RecipeLike = None) -> Callable[..., Report]:
    """Measure what a recipe would do, and change neither the model nor any compiled code.

    Args:
        model: It runs as a copy in eval mode.
        recipe: A recipe dict or a scheme's name. None follows `configure`, or else is `rowwise`.

    Returns:
        A function that takes the model's inputs. It returns a `Report` with each layer's `snr`
        and the `output_error`.

    Raises:
        ValueError: From that function, if the recipe does not fit the model.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), torch.randn(4, 64)
        >>> eight_bits = fp8_fx.explain(model)(x).output_error.snr
        >>> four_bits = fp8_fx.explain(model, "nvfp4")(x).output_error.snr
        >>> eight_bits > four_bits
        True
    """
    return lambda *args, **kwargs: explanation.explain(model, recipe, Batch(args, kwargs))


def suggest_recipe(
    model: nn.Module,
    batches: Iterable[object],
    keep: int | None = None,
    *,
    bits: float | None = None,
) -> dict[str, Any]:
    """Rank layers by what their rounding does to the output, and write a recipe from that.

    Args:
        model: An unquantized model, which does not change.
        batches: Typical inputs. Each is a tensor, a tuple of arguments or a dict of keywords.
        keep: How many of the most sensitive layers to leave alone. The default is 3. Siblings that
            servers fuse, such as q, k and v, count as one.
        bits: In place of `keep`: the mean size of a weight. Within it, each layer gets `nvfp4`,
            `rowwise` or None.

    Returns:
        A recipe dict, which `json` can write.

    Raises:
        ValueError: Both `keep` and `bits` are given, `bits` cannot be met, or no layer affects
            the output.
        TypeError: A batch has another form.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
        >>> recipe = fp8_fx.suggest_recipe(model, [torch.randn(32, 64)], keep=1)
        >>> list(recipe.values())
        ['rowwise', None]
    """
    if bits is None:
        return suggestion.spare_the_worst(model, batches, 3 if keep is None else keep)
    if keep is not None:
        raise ValueError("Pass keep or bits, not both: bits decides which layers to leave alone.")
    return suggestion.fit_budget(model, batches, bits)


def _compile_graph(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    from fp8_fx.backend import compile_graph

    return compile_graph(*args, **kwargs)


# An installed package is found through its entry point; a bare checkout is not.
if "fp8_fx" not in torch.compiler.list_backends():
    register_backend(_compile_graph, name="fp8_fx")
