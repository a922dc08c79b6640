"""A checkpoint that exists only as its config, and makes up each matrix when it is read."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8_fx.checkpoint import names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.producers import Encoding, QuantConfig
from fp8_fx.checkpoint.stored import beside, invert
from fp8_fx.formats.schemes import E4M3_MAX, SCHEMES
from fp8_fx.kernels.problem import E2M1_PAIRS, E4M3
from fp8_fx.model.catalog import Catalog, is_transposed
from fp8_fx.model.recipe import Recipe
from fp8_fx.weights.packing import oriented

# The largest magnitudes that the made-up scales allow.
_WEIGHT_AMAX, _INPUT_AMAX = 0.04, 16.0


def random_entries(catalog: Catalog, quant: QuantConfig | None) -> dict[str, Entry]:
    """The linears' weights, as the producer of `format` would have stored them."""
    linears = dict(catalog.linears())
    places = {name: each for name, each in names.places_of(catalog).items() if each in linears}
    distinct = {id(linears[place]): name for name, place in places.items()}.values()
    tensors = {name: linears[places[name]] for name in distinct}
    defaults, entries = Catalog({"": catalog.modules[""]}, Recipe(None)), list[Entry]()
    for name, source in names.sources_to_write(catalog.modules[""], tensors).items():
        place, tensor = places[name], tensors[name]
        aliases = names.aliases(catalog, place, source.entries[0])
        encoding = quant.encoding(aliases) if quant and quant.quantizes(aliases) else None
        # Configs do not always list the heads and routers that their producers leave alone.
        sensitive = not defaults.decide(tensor, [place]).selected
        if quant and sensitive and aliases[0] not in quant.targets:
            encoding = None
        for entry in source.entries:
            if encoding:
                shape = oriented(entry.shape, is_transposed(catalog.modules[place.path]))
                entries += _quantized(entry.name, shape, encoding)
            else:
                entries.append(_entry(entry.name, entry.dtype, entry.shape, _uniform, _WEIGHT_AMAX))
    return {entry.name: entry for entry in entries}


def _quantized(name: str, shape: tuple[int, ...], encoding: Encoding) -> Iterator[Entry]:
    scheme, (*stack, outputs, inputs) = SCHEMES[encoding.setting.scheme], shape
    height, width = encoding.block_shape
    blocks = (*stack, -(-outputs // height), -(-inputs // width))
    if scheme.bits == 4:
        yield _entry(name, E2M1_PAIRS, (*stack, outputs, inputs // 2), _uniform, 256)
        yield _entry(beside(name, encoding.blocks[0]), E4M3, blocks, _constant, E4M3_MAX)
    else:
        yield _entry(name, E4M3, shape, _uniform, E4M3_MAX)
    scales = [
        (encoding.scale, (*stack, outputs) if encoding.per_row else (), _WEIGHT_AMAX),
        (encoding.blocks if scheme.bits == 8 else (), blocks, _WEIGHT_AMAX),
        (encoding.input_scale, (), _INPUT_AMAX),
    ]
    for aliases, size, amax in scales:
        if aliases:
            # A power of two suits ue8m0 too.
            scale = torch.tensor(amax / scheme.limit, device="cpu").log2().ceil().exp2()
            value = float(invert(scale) if encoding.inverted else scale)
            yield _entry(beside(name, aliases[0]), torch.float32, size, _constant, value)


def _entry(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], make: Callable[..., Tensor], size: float
) -> Entry:
    return Entry(name, dtype, shape, functools.partial(make, shape, dtype, size))


def _uniform(shape: tuple[int, ...], dtype: torch.dtype, bound: float) -> Tensor:
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound if dtype.is_floating_point else 0, bound).to(dtype)


def _constant(shape: tuple[int, ...], dtype: torch.dtype, value: float) -> Tensor:
    return torch.full(shape, value, dtype=torch.float32, device="cpu").to(dtype)
