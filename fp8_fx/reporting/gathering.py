"""Make a report from the records on a model and its parts, and from its weights."""

import dataclasses
from typing import Any

from fp8_fx import ops
from fp8_fx.compat.dynamo import compile_arguments, uncompiled
from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.model import records
from fp8_fx.model.catalog import Catalog, Place, is_transposed, join, module_behind
from fp8_fx.model.records import Graph, Layer, Reason, Records
from fp8_fx.ops.usage import usage_of
from fp8_fx.reporting.report import Report
from fp8_fx.tuning import cost
from fp8_fx.weights.convert import obstacle
from fp8_fx.weights.packing import caveat, oriented
from fp8_fx.weights.tensor import FP8Weight

_UNSEEN = Reason(
    "no compiled graph has used it: it has not run yet, or it ran uncompiled",
    "Call fp8_fx.quantize_(model): a converted layer is quantized however it is called, as in "
    "`generate`, which bypasses the compiled code of an encoder or a wrapper.",
)
_DEQUANTIZED = Reason(
    "it is stored quantized, but multiplied in a form that needs its dequantized values",
    "Write it as F.linear(x, weight, bias).",
)


def gather(compiled: Any) -> Report:
    if not callable(compiled):
        raise TypeError("report takes a module or a function that was given to torch.compile.")
    function = uncompiled(compiled)
    function = getattr(function, "__func__", function)
    model = module_behind(compiled)
    if model is None and function in records.model_of_function:
        model = records.model_of_function[function]()
    catalog = Catalog({} if model is None else {"": model})

    report = _merged(_records_in(compiled, catalog.modules or {"": function}))
    layers, first_names = report.layers, dict[int, str]()
    for place, weight in catalog.matrices():
        recorded = layers.get(place.layer)
        # A converted weight may reach the FP8 op by itself where a graph could not be rewritten.
        if recorded is None or (not recorded.scheme and _has_run(local(weight))):
            layers[place.layer] = _from_weight(catalog, place)
        if (first := first_names.setdefault(id(weight), place.layer)) != place.layer:
            layers[place.layer] = dataclasses.replace(layers[place.layer], shares_with=first)

    order = {name: index for index, name in enumerate(catalog.modules)}
    names = sorted(layers, key=lambda n: order.get(n, order.get(n.rpartition(".")[0], len(order))))
    report.layers = {name: _completed(layers[name], name) for name in names}
    return report


def _records_in(compiled: Any, owners: dict[str, Any]) -> dict[str, Records]:
    """Each owner's records under the options of `compiled`, or else under the last ones used."""
    arguments = compile_arguments(compiled)
    wanted = None if arguments is None else records.options_key(**arguments)
    found = {}
    for prefix, owner in owners.items():
        owned = records.records_by_owner.get(owner, {})
        key = next(reversed(owned), "")
        # A part that was compiled by itself keeps its own options.
        if wanted in owned or (wanted and owned and not (prefix and owned[key].graphs)):
            key = wanted or key
        if key in owned:
            found[prefix] = owned[key]
    return found


def _merged(by_prefix: dict[str, Records]) -> Report:
    layers: dict[str, Layer] = {}
    graphs: dict[Graph, Graph] = {}
    for prefix, found in reversed(by_prefix.items()):
        layers |= {join(prefix, name): layer for name, layer in found.layers.items()}
        for graph, served in found.graphs.items():
            copy = graphs.setdefault(graph, dataclasses.replace(graph, layer_names=[]))
            copy.layer_names[:0] = [{at: join(prefix, x[at]) for at in x} for x in served.values()]
    breaks = dict.fromkeys(x for each in by_prefix.values() for x in each.graph_breaks)
    lapses = dict.fromkeys(x for each in by_prefix.values() for x in each.lapses)
    warnings = [f"{why}. {remedy}" for why, remedy in lapses]
    return Report(layers, list(graphs.values()), list(breaks), warnings=warnings)


def _has_run(weight: Any) -> bool:
    return isinstance(weight, FP8Weight) and bool(usage_of(weight.codes).launches)


def _from_weight(catalog: Catalog, place: Place) -> Layer:
    """The record of a matrix for which no graph speaks."""
    whole = catalog.tensor_at(place)
    weight, decision = local(whole), catalog.decide(whole, catalog.users(whole))
    shape = oriented(weight.shape, is_transposed(catalog.modules[place.path], place.attribute))
    size = weight.numel() * weight.itemsize
    layer = Layer(place.layer, shape, weight.device, size, size, key=decision.key)
    if isinstance(weight, FP8Weight):
        usage = usage_of(weight.codes)
        reason = (
            _DEQUANTIZED if usage.dequantized else caveat(weight.setting, shape[-1], weight.device)
        )
        why, remedy = reason or (None, None)
        runs = usage.launches or not usage.dequantized
        return dataclasses.replace(
            layer,
            scheme=scheme_on(gpu_of(weight.device), weight.setting.scheme) if runs else None,
            key=decision.key if decision.setting == weight.setting else "(quantize_)",
            reason=why,
            remedy=remedy,
            bytes_after=weight.quantized.nbytes,
            keeps_original=False,
            _usage=usage,
        )
    hindrance = obstacle(catalog, place, decision.setting or Setting())
    if hindrance and decision.key is not None:  # A default's reason, such as a router's, wins.
        why, remedy = hindrance
    else:
        why, remedy = decision.reason or _UNSEEN
    if why == _UNSEEN.why and weight.ndim == 3:
        remedy += " Experts in a loop compile after set_experts_implementation('grouped_mm')."
    return dataclasses.replace(layer, reason=why, remedy=remedy)


def _completed(layer: Layer, name: str) -> Layer:
    if layer.scheme is None or layer._usage is None:
        return dataclasses.replace(layer, name=name, _usage=None)
    gpu, kernels = gpu_of(layer.device), dict[str, None]()
    for call, choice in list(layer._usage.launches):
        problem, asked = ops.parse(call)
        # Compiles of one model under different options share its FP8 copies.
        ours = (scheme_on(gpu, problem.setting.scheme), asked) == (layer.scheme, layer.kernel)
        if ours or not layer.keeps_original:
            kernels[choice.split()[0]] = None
    return dataclasses.replace(
        layer,
        name=name,
        kernel="/".join(kernels) or None,
        prediction=cost.predict(gpu, layer.scheme, *layer.shape[-2:]),
        _usage=None,
    )
