"""Notice calls of a compiled model that bypass its rewritten graphs, and so run unquantized."""

from types import CodeType

from fp8_fx.backend.naming import Scope
from fp8_fx.compat.dynamo import backend_of, is_compiled
from fp8_fx.compat.hosts import compiled_decode_step
from fp8_fx.model import records
from fp8_fx.model.records import Reason
from fp8_fx.warning import warn
from fp8_fx.weights.selection import plan_conversion

_CONVERT = "Call fp8_fx.quantize_(model) first: a converted model is quantized uncompiled too."


def note_recompile_limit(scope: Scope, options_key: str, code: CodeType) -> None:
    why = (
        f"Dynamo reached its recompile limit in {code.co_name} ({code.co_filename}:"
        f"{code.co_firstlineno}), so calls that need another graph run that code unquantized"
    )
    bypass = Reason(why, _CONVERT)
    # The limit belongs to the code, so it also holds for models that reuse these graphs later.
    for graph in records.records_of(scope.owner, options_key).graphs:
        graph.bypass = bypass
    note(scope, options_key, bypass)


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


def note_checkpoint(scope: Scope, options_key: str, cause: str, strict: bool) -> None:
    why = f"Dynamo cannot trace a checkpointed function ({cause}), so all of it runs unquantized"
    if strict and plan_conversion(scope.catalog):
        raise RuntimeError(f"fp8_fx: {why}, and strict is on. {_CONVERT}")
    note(scope, options_key, Reason(why, _CONVERT))


def is_ours(backend: object) -> bool:
    return str(getattr(backend, "__module__", "")).startswith("fp8_fx.")


def note(scope: Scope, options_key: str, bypass: Reason) -> None:
    """Record and warn, once for each model. A converted model does not depend on its graphs."""
    known = records.records_of(scope.owner, options_key).bypasses
    if bypass in known:
        return
    if _depends_on_copies(scope, options_key) or plan_conversion(scope.catalog):
        if not known:
            warn(f"fp8_fx: {bypass.why}. {bypass.remedy}")
        known[bypass] = None


def _depends_on_copies(scope: Scope, options_key: str) -> bool:
    """Whether some layer is quantized only in a graph, and keeps its original weight."""
    for holder in (scope.owner, *scope.catalog.modules.values()):
        held = records.records_by_owner.get(holder, {}).get(options_key)
        if held and any(layer.scheme and layer.keeps_original for layer in held.layers.values()):
            return True
    return False
