"""Notice when some of a compiled model's calls run without FP8, although its graphs have it."""

import warnings
from types import CodeType

from fp8_fx.backend.naming import Scope
from fp8_fx.compat.dynamo import backend_of, is_compiled
from fp8_fx.compat.hosts import compiled_decode_step
from fp8_fx.model import records
from fp8_fx.model.records import Reason
from fp8_fx.weights.convert import plan_conversion

_CONVERT = "Call fp8_fx.quantize_(model) first: a converted model is quantized uncompiled too."


def note_recompile_limit(scope: Scope, options_key: str, code: CodeType) -> None:
    why = (
        f"Dynamo reached its recompile limit in {code.co_name} ({code.co_filename}:"
        f"{code.co_firstlineno}), so calls that need another graph run that code unquantized"
    )
    lapse = Reason(why, _CONVERT)
    # The limit belongs to the code, so it also holds for models that reuse these graphs later.
    for graph in records.records_of(scope.owner, options_key).graphs:
        graph.lapse = lapse
    note(scope, options_key, lapse)


def note_generate(scope: Scope, options_key: str) -> None:
    """transformers' `generate` may compile its decode step itself, and keeps it on the model."""
    decode_step = compiled_decode_step(scope.owner)
    if decode_step is None:
        return
    if not is_ours(backend_of(decode_step)):
        why = "`generate` compiles the decode step with another backend, so it runs unquantized"
        note(scope, options_key, Reason(why, _CONVERT))
    elif not any(map(is_compiled, scope.catalog.modules.values())):
        why = "`generate` compiles only the decode step, so the prompt runs unquantized"
        note(scope, options_key, Reason(why, _CONVERT))


def is_ours(backend: object) -> bool:
    return str(getattr(backend, "__module__", "")).startswith("fp8_fx.")


def note(scope: Scope, options_key: str, lapse: Reason) -> None:
    """Record and warn, once for each model. A converted model does not depend on its graphs."""
    found = records.records_of(scope.owner, options_key)
    if lapse in found.lapses:
        return
    holders = [scope.owner, *scope.catalog.modules.values()]
    parts = filter(
        None, (records.records_by_owner.get(each, {}).get(options_key) for each in holders)
    )
    copied = any(x.scheme and x.keeps_original for each in parts for x in each.layers.values())
    if copied or plan_conversion(scope.catalog):
        if not found.lapses:
            warnings.warn(f"fp8_fx: {lapse.why}. {lapse.remedy}", stacklevel=2)
        found.lapses[lapse] = None
