"""The public functions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from fp8_fx.accuracy import explanation, judging, suggestion
from fp8_fx.accuracy.batches import Batch
from fp8_fx.accuracy.calibration import calibrated
from fp8_fx.accuracy.comparison import Comparison
from fp8_fx.compat.dynamo import register_backend
from fp8_fx.compat.sharding import local
from fp8_fx.integrations.methods import adapt
from fp8_fx.integrations.pipelines import is_pipeline, models_in, recorded_steps
from fp8_fx.integrations.restoring import restore_model
from fp8_fx.integrations.sentences import as_batches
from fp8_fx.model import catalog
from fp8_fx.model.recipe import Recipe, RecipeLike
from fp8_fx.model.records import forget
from fp8_fx.reporting.gathering import gather
from fp8_fx.reporting.report import Report
from fp8_fx.warning import warn
from fp8_fx.weights.codes import guard
from fp8_fx.weights.convert import WeightQuantizer, quantize_in_place, requantize
from fp8_fx.weights.selection import plan_conversion, warn_of_leftovers
from fp8_fx.weights.tensor import FP8Weight

Model = TypeVar("Model")  # a module or a pipeline


def configure(model: Model, recipe: RecipeLike = None) -> Model:
    """Attach a recipe to a model, so that any part that is compiled or loaded later follows it.

    Args:
        model: The whole model, whose module names the recipe's keys match; or a pipeline.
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
    for module in models_in(model):
        catalog.attach(module, recipe)
        guard(module)
        forget(module)
    return model


def quantize_(
    model: Model,
    recipe: RecipeLike = None,
    calibration: Iterable[object] | None = None,
    *,
    method: Literal["gptq"] | None = None,
) -> Model:
    """Quantize the linears' weights in place, and free the originals.

    The layers then run quantized whether or not the model is compiled. A layer that is converted
    already changes only if a key of the recipe, or an explicit "*", asks for something else.

    Args:
        model: A module, or a diffusers pipeline, whose denoisers are converted.
        recipe: A recipe dict or a scheme's name. None follows `configure`, or else is `rowwise`.
        calibration: Batches of typical inputs, to which scales and biases are fitted. A batch is
            a tensor, a tuple of arguments or a dict of keyword arguments. A diffusers pipeline
            takes its own arguments, and a model of sentence-transformers takes sentences.
        method: "gptq" fits the codes too, and adds no bias to a layer that has none.

    Returns:
        `model`.

    Raises:
        ValueError: The recipe does not fit the model, a weight is on the meta device, or `method`
            is unknown or has no `calibration`.
        TypeError: A batch has another form.

    Example:
        >>> layer = fp8_fx.quantize_(nn.Linear(64, 8), "int8", calibration=[torch.randn(32, 64)])
        >>> layer.weight
        FP8Weight(int8, [8, 64], torch.float32, cpu)
    """
    if method not in (None, "gptq"):
        raise ValueError(f"method is 'gptq', or None for the default, not {method!r}.")
    if method is not None and calibration is None:
        raise ValueError("method='gptq' needs typical inputs. Pass calibration=batches.")
    modules = models_in(model)
    if calibration is None or isinstance(model, nn.Module):
        for module in modules:
            _quantize_module(module, recipe, calibration, method == "gptq")
        return model
    for module in modules:  # A mistake must not wait for the pipeline to run.
        Recipe(recipe).check(catalog.Catalog({"": module}).names)
    with recorded_steps(model, calibration) as steps:
        for module, inputs in zip(modules, steps, strict=True):
            if not inputs:
                warn(
                    f"fp8_fx gives plain scales to a {type(module).__name__} that no call reached."
                )
            _quantize_module(module, recipe, inputs or None, method == "gptq")
    return model


def _quantize_module(
    model: nn.Module, recipe: RecipeLike, batches: Iterable[object] | None, gptq: bool
) -> None:
    if batches is None:
        _convert(model, recipe, None)
    else:
        with calibrated(model, recipe, as_batches(model, batches), gptq) as quantizer:
            _convert(model, recipe, quantizer)
    layers = catalog.Catalog({"": model})
    warn_of_leftovers(layers)
    if recipe is None and hasattr(model, catalog.ATTACHED) and _selects_nothing(layers):
        warn(
            "fp8_fx.quantize_ converts nothing: the recipe that the model was configured or loaded "
            "with leaves every layer alone. Pass a recipe, such as 'rowwise'."
        )


def _selects_nothing(layers: catalog.Catalog) -> bool:
    weights = [weight for _, weight in layers.linears()]
    return not any(
        isinstance(local(weight), FP8Weight) or layers.decide(weight, layers.users(weight)).selected
        for weight in weights
    )


def _convert(model: nn.Module, recipe: RecipeLike, quantizer: WeightQuantizer | None) -> None:
    if recipe is not None:
        catalog.attach(model, recipe)
    forget(model)
    with torch.inference_mode(False):  # Inference tensors could not be saved for backward.
        quantize_in_place(catalog.Catalog({"": model}), quantizer)
    adapt(model)


def dequantize_(model: Model) -> Model:
    """Give a converted model ordinary parameters again, and remove all that conversion added.

    The weights keep their rounded values. Biases that calibration added go, and so does the recipe.

    Args:
        model: A module or a pipeline.

    Returns:
        `model`.

    Raises:
        ValueError: A converted layer is offloaded, or under FSDP.

    Example:
        >>> layer = fp8_fx.dequantize_(fp8_fx.quantize_(nn.Linear(64, 8)))
        >>> type(layer.weight).__name__, layer.weight.requires_grad
        ('Parameter', True)
    """
    for module in models_in(model, every=True):
        restore_model(module)
    return model


def compare(
    model: Callable[..., Any], reference: Callable[..., Any] | None, batches: Iterable[object]
) -> Comparison:
    """Measure how far a model's outputs are from a reference's, whoever quantized it.

    Both run in eval mode and without gradients, each on its own device, and neither changes.

    Args:
        model: A converted or compiled model, or any other.
        reference: Usually the unquantized model. With None, the result is only a perplexity.
        batches: Each is a tensor, a tuple of arguments or a dict of keyword arguments. Positions
            that a dict's `attention_mask` marks as padding do not count.

    Returns:
        A `Comparison`. Print it, or end a notebook's cell with it.

    Raises:
        ValueError: There are no batches, or the outputs have no floats or differ in shape.
        TypeError: A batch has another form.

    Example:
        >>> import copy
        >>> reference = nn.Linear(64, 64)
        >>> model = fp8_fx.quantize_(copy.deepcopy(reference))
        >>> fp8_fx.compare(model, reference, [torch.randn(32, 64)]).cosine > 0.99
        True
    """
    return judging.compare(model, reference, as_batches(model, batches))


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
        compiled: A compiled or converted model, a compiled function, or a pipeline.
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
        compiled, *others = models_in(compiled)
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
        TypeError: `recipe` is no recipe, as when the inputs are given here.

    Example:
        >>> model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), torch.randn(4, 64)
        >>> eight_bits = fp8_fx.explain(model)(x).output_error.snr
        >>> four_bits = fp8_fx.explain(model, "nvfp4")(x).output_error.snr
        >>> eight_bits > four_bits
        True
    """
    if not (recipe is None or isinstance(recipe, str | Mapping)) or _holds_tensors(recipe):
        raise TypeError("explain takes a recipe. Its result takes the inputs: explain(model)(x).")
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    if any(isinstance(local(weight), FP8Weight) for weight in weights):
        warn(
            "fp8_fx.explain needs the original weights to measure an error, and this model is "
            "converted. Use fp8_fx.compare(model, reference, batches)."
        )
        if recipe is None and not plan_conversion(catalog.Catalog({"": model})):
            return lambda *args, **kwargs: gather(model)
    return lambda *args, **kwargs: explanation.explain(model, recipe, Batch(args, kwargs))


def _holds_tensors(recipe: RecipeLike) -> bool:
    return isinstance(recipe, Mapping) and any(map(torch.is_tensor, recipe.values()))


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
    batches = as_batches(model, batches)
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
