"""A checkpoint that exists only as its config, and makes up each matrix when it is read."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8_fx.checkpoint import names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.names import beside
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig
from fp8_fx.checkpoint.sources import sources_to_write
from fp8_fx.formats.format import ceil_div
from fp8_fx.model.catalog import Catalog, is_transposed
from fp8_fx.model.recipe import Recipe
from fp8_fx.weights.packing import oriented

# The largest magnitudes that the made-up scales allow.
_WEIGHT_AMAX, _INPUT_AMAX = 0.04, 16.0


def random_entries(catalog: Catalog, quant: QuantConfig | None) -> dict[str, Entry]:
    """The linears' weights, as the producer of `quant` would have stored them."""
    linears = dict(catalog.linears())
    places = {name: place for name, place in names.places_of(catalog).items() if place in linears}
    distinct = {id(linears[place]): name for name, place in places.items()}.values()
    tensors = {name: linears[places[name]] for name in distinct}
    defaults = Catalog({"": catalog.modules[""]}, Recipe(None))
    entries: list[Entry] = []
    sources = sources_to_write(catalog.modules[""], tensors, quant is not None)
    for name, source in sources.items():
        place, tensor = places[name], tensors[name]
        aliases = names.aliases(catalog, place, source.entries[0])
        encoding = quant.encoding(aliases) if quant and quant.quantizes(aliases) else None
        # Configs do not always list the heads and routers that their producers leave alone.
        sensitive = not defaults.decide(tensor, [place]).selected
        if quant and sensitive and aliases.paths[0] not in quant.targets:
            encoding = None
        transposed = is_transposed(catalog.modules[place.path], place.attribute)
        for entry in source.entries:
            if encoding and encoding.packed and not encoding.packed.is_int8:
                raise ValueError(encoding.packed.describe(name) + " A dummy cannot stand for it.")
            if encoding:
                entries += _quantized(entry.name, oriented(entry.shape, transposed), encoding)
            else:
                entries.append(_entry(entry.name, entry.dtype, entry.shape, _uniform, _WEIGHT_AMAX))
    return {entry.name: entry for entry in entries}


def _quantized(name: str, shape: tuple[int, ...], encoding: Encoding) -> Iterator[Entry]:
    format = encoding.format
    *stack, N, K = shape
    height, width = encoding.block_shape
    blocks = (*stack, ceil_div(N, height), ceil_div(K, width))
    bound = 256 if format.code.packing > 1 else format.code.largest
    yield _entry(name, format.code.dtype, (*stack, N, K // format.code.packing), _uniform, bound)
    scales = [
        (encoding.scale, (*stack, N) if encoding.per_row else (), _WEIGHT_AMAX),
        (encoding.input_scale, (), _INPUT_AMAX),
    ]
    if element := format.block_scale:
        block_scale = _power_of_two(_WEIGHT_AMAX / format.largest)
        if format.has_global_scale:
            block_scale = element.largest
        value = float(element.encode(torch.tensor(block_scale, device="cpu")))
        yield _entry(
            beside(name, encoding.block_scales[0]), element.dtype, blocks, _constant, value
        )
    for aliases, size, amax in scales:
        if aliases:
            scale = _power_of_two(amax / format.largest)
            value = 1 / scale if encoding.inverted else scale
            yield _entry(beside(name, aliases[0]), torch.float32, size, _constant, value)


def _power_of_two(scale: float) -> float:
    """So that it suits ue8m0 too."""
    return 2.0 ** math.ceil(math.log2(scale))


def _entry(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], make: Callable[..., Tensor], size: float
) -> Entry:
    return Entry(name, dtype, shape, functools.partial(make, shape, dtype, size))


def _uniform(shape: tuple[int, ...], dtype: torch.dtype, bound: float) -> Tensor:
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound if dtype.is_signed else 0, bound).to(dtype)


def _constant(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    return torch.full(shape, value, dtype=torch.float32, device="cpu").to(dtype)
