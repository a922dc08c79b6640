"""Make a report from the records on a model and its parts, and from its weights."""

import dataclasses
from collections.abc import Mapping

from fp8_fx import ops
from fp8_fx.compat.dynamo import compile_arguments, uncompiled
from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.model import records
from fp8_fx.model.catalog import Catalog, Place, is_transposed, join
from fp8_fx.model.records import Graph, GraphBreak, Layer, Owner, Reason, Records
from fp8_fx.model.roots import module_behind
from fp8_fx.ops.usage import usage_of
from fp8_fx.reporting.report import Report
from fp8_fx.tuning import cost
from fp8_fx.weights.packing import caveat, oriented
from fp8_fx.weights.selection import obstacle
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


def gather(compiled: object) -> Report:
    if not callable(compiled):
        raise TypeError("report takes a module or a function that was given to torch.compile.")
    function = uncompiled(compiled)
    function = getattr(function, "__func__", function)
    model = module_behind(compiled)
    if model is None and function in records.model_of_function:
        model = records.model_of_function[function]()
    catalog = Catalog({} if model is None else {"": model})

    report = _merged(_records_in(compiled, catalog.modules or {"": function}))
    layers = report.layers
    first_names: dict[int, str] = {}  # of each weight
    for place, weight in catalog.matrices():
        recorded = layers.get(place.layer)
        # A converted weight may reach our op by itself where a graph could not be rewritten.
        if recorded is None or (not recorded.scheme and _has_run(local(weight))):
            layers[place.layer] = _from_weight(catalog, place)
        if (first := first_names.setdefault(id(weight), place.layer)) != place.layer:
            layers[place.layer] = dataclasses.replace(layers[place.layer], shares_with=first)

    order = {name: index for index, name in enumerate(catalog.modules)}

    def position(layer: str) -> int:
        module = layer if layer in order else layer.rpartition(".")[0]
        return order.get(module, len(order))

    report.layers = {name: _completed(layers[name], name) for name in sorted(layers, key=position)}
    reasons = [layer.reason or "" for layer in report.layers.values()]
    if count := sum(reason.startswith(records.IN_ANOTHER_GRAPH) for reason in reasons):
        report.warnings.append(f"{count} of the layers are quantized in some graphs only.")
    return report


def _records_in(compiled: object, owners: Mapping[str, Owner]) -> dict[str, Records]:
    """Each owner's records under the options of `compiled`, or else under the last ones used."""
    arguments = compile_arguments(compiled)
    wanted = None if arguments is None else records.options_key(**arguments)
    found = {}
    for prefix, owner in owners.items():
        owned = records.records_by_owner.get(owner, {})
        if not owned:
            continue
        latest = owned[next(reversed(owned))]
        is_compiled_by_itself = bool(prefix and latest.graphs)  # It keeps its own options.
        if wanted is not None and wanted in owned:
            found[prefix] = owned[wanted]
        elif wanted is None or is_compiled_by_itself:
            found[prefix] = latest
    return found


def _merged(by_prefix: dict[str, Records]) -> Report:
    layers: dict[str, Layer] = {}
    graphs: dict[Graph, Graph] = {}
    for prefix, found in reversed(by_prefix.items()):
        layers |= {join(prefix, name): layer for name, layer in found.layers.items()}
        for graph, served in found.graphs.items():
            copy = graphs.setdefault(graph, dataclasses.replace(graph, layer_names=[]))
            copy.layer_names[:0] = [_prefixed(prefix, names) for names in served.values()]
    breaks: dict[GraphBreak, None] = {}
    bypasses: dict[Reason, None] = {}
    for found in by_prefix.values():
        breaks |= found.graph_breaks
        bypasses |= found.bypasses
    warnings = [f"{why}. {remedy}" for why, remedy in bypasses]
    return Report(layers, list(graphs.values()), list(breaks), warnings=warnings)


def _prefixed(prefix: str, names: Mapping[int, str]) -> dict[int, str]:
    return {position: join(prefix, name) for position, name in names.items()}


def _has_run(weight: object) -> bool:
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
    gpu = gpu_of(layer.device)
    kernels: dict[str, None] = {}
    for call, choice in list(layer._usage.launches):
        problem, asked = ops.parse(call)
        # Compiles of one model under different options share its quantized copies.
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
