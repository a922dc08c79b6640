"""Which of a model's weights `quantize_` converts, and why it leaves the others."""

from collections import Counter, defaultdict

from torch import Tensor, nn

from fp8_fx.compat.sharding import local
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_transposed, listed
from fp8_fx.model.records import Reason
from fp8_fx.warning import warn
from fp8_fx.weights.packing import misfit, oriented
from fp8_fx.weights.tensor import FP8Weight

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def is_convertible(weight: Tensor) -> bool:
    """Whether this rank's part of a parameter is ordinary floats, and not empty."""
    shard = local(weight)
    is_plain = type(shard) in (Tensor, nn.Parameter) and isinstance(weight, nn.Parameter)
    return is_plain and shard.dtype in FLOATS and shard.numel() > 0


def obstacle(catalog: Catalog, place: Place, setting: Setting) -> Reason | None:
    """Why `quantize_` cannot convert one of a model's matrices, if it cannot."""
    module, weight = catalog.modules[place.path], catalog.tensor_at(place)
    if isinstance(module, _CONVOLUTIONS):
        remedy = "Only linears are quantized. An nn.Linear can replace a 1×1 convolution."
        return Reason("it is a convolution", remedy)
    if not catalog.is_linear(place):
        why = "it is no linear layer's weight, and no compiled graph has multiplied by it"
        return Reason(why, "Compile its module, which rewrites it or says why not.")
    if weight.dtype not in FLOATS:
        remedy = "Keep it in bfloat16, float16 or float32, without layerwise casting."
        return Reason(f"its weight is stored as {weight.dtype}", remedy)
    if not is_convertible(weight):
        why = "its weight is empty, a buffer, or of a tensor subclass"
        return Reason(why, "Make it an ordinary parameter.")
    shape = oriented(local(weight).shape, is_transposed(module, place.attribute))
    return misfit(setting, shape[-1])


def plan_conversion(catalog: Catalog) -> dict[Place, tuple[Setting, list[Place]]]:
    """What `quantize_` would convert: the setting and all users of each weight, by its first."""
    planned = {}
    for place, weight in catalog.linears():
        users = catalog.users(weight)
        setting = catalog.decide(weight, users).setting
        if setting and not obstacle(catalog, place, setting):
            planned[users[0]] = setting, users
    return planned


def plan_changes(catalog: Catalog) -> dict[Place, tuple[Setting | None, list[Place]]]:
    """The converted weights of which the recipe asks something else, as in `plan_conversion`."""
    planned = {}
    for place, weight in catalog.linears():
        held, users = local(weight), catalog.users(weight)
        if not isinstance(held, FP8Weight):
            continue
        decision = catalog.decide(weight, users)
        if decision.setting == held.setting or not catalog.is_requested(place, decision):
            continue
        reason = decision.reason if decision.selected else None
        if decision.setting:
            reason = misfit(decision.setting, held.quantized.shape[-1])
        if reason:
            warn(f"fp8_fx keeps {place.layer!r} in {held.setting.scheme}: {reason.why}.")
        else:
            planned[users[0]] = decision.setting, users
    return planned


def warn_of_leftovers(catalog: Catalog) -> None:
    """After a conversion. What the recipe or a default leaves alone is no surprise."""
    converted, left = 0, Counter[str]()
    unexpected: dict[str, list[str]] = defaultdict(list)  # layers, by the reason
    idle_keys: dict[str | None, str] = {}
    busy_keys: set[str | None] = {"*"}
    distinct = {id(weight): (place, weight) for place, weight in catalog.matrices()}
    for place, weight in distinct.values():
        decision = catalog.decide(weight, catalog.users(weight))
        if isinstance(local(weight), FP8Weight):
            converted += weight.numel()
            busy_keys.add(decision.key)
        elif decision.selected:
            reason = obstacle(catalog, place, decision.setting) if decision.setting else None
            reason = reason or decision.reason
            assert reason is not None
            left[reason.why] += weight.numel()
            if catalog.is_linear(place) and is_convertible(weight):
                unexpected[reason.why].append(place.layer)
                busy_keys.add(decision.key)
            else:
                idle_keys[decision.key] = reason.why
    for why, layers in unexpected.items():
        warn(f"fp8_fx leaves {listed(layers)} alone: {why}.")
    for key in idle_keys.keys() - busy_keys:
        warn(f"fp8_fx converts nothing for the recipe key {key!r}: {idle_keys[key]}.")
    if left.total() > converted:
        warn(
            f"fp8_fx.quantize_ left {left.total() / (left.total() + converted):.0%} of the "
            f"selected weights unconverted. The commonest reason: {left.most_common(1)[0][0]}. "
            "fp8_fx.report(model) lists them."
        )
