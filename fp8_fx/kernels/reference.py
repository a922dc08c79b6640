"""The numerics in plain PyTorch. It is the CPU path and the oracle that kernels must match."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx.formats.schemes import AMAX_FLOOR, E2M1_MAX, E4M3_MAX, FLOAT32_MAX, SCHEMES, Setting
from fp8_fx.kernels.problem import E2M1_PAIRS, E4M3, Operands, Packed, Problem

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def scale_for(amax: Tensor, scale_ub: float | None = None, limit: float = E4M3_MAX) -> Tensor:
    if scale_ub is not None:  # An infinite row must stay visibly broken, not saturate.
        amax = torch.where(amax < math.inf, amax.clamp(max=scale_ub), amax)
    # On a GPU, dividing by a Python number multiplies by its rounded reciprocal.
    return amax.clamp(min=AMAX_FLOOR * limit / E4M3_MAX) / amax.new_full((), limit)


def tensor_scale(values: Tensor, scheme: str, scale_ub: float | None = None) -> Tensor:
    """One scale, shaped [1]. It ignores NaN and infinity, so that they spoil only their row."""
    amax = values.abs().nan_to_num(0, 0).amax() if values.numel() else values.new_zeros(())
    return scale_for(amax.float().view(1), scale_ub, SCHEMES[scheme].limit)


def encode(values: Tensor, scale: Tensor) -> Tensor:
    return (values * scale.reciprocal()).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)


def quantize(values: Tensor, scale_ub: float | None = None) -> tuple[Tensor, Tensor]:
    """Return e4m3 codes and one fp32 scale for each row, with a last dimension of 1."""
    values = values.float()
    scale = scale_for(values.abs().amax(-1, keepdim=True), scale_ub)
    return encode(values, scale), scale


def quantize_weight(values: Tensor, setting: Setting, scale: Tensor | None = None) -> Packed:
    """`scale` replaces the one that a per-tensor scheme would take from `values`."""
    return _quantize(values, setting, scale, None, SCHEMES[setting.scheme].block_rows)


def quantize_input(values: Tensor, setting: Setting, scale: Tensor | None = None) -> Packed:
    return _quantize(values, setting, scale, setting.scale_ub, 1)


def _quantize(
    values: Tensor, setting: Setting, scale: Tensor | None, scale_ub: float | None, height: int
) -> Packed:
    scheme, values = SCHEMES[setting.scheme], values.float()
    rows = values.new_ones((*values.shape[:-1], 1))
    if scheme.per_tensor:
        scale = rows * (tensor_scale(values, setting.scheme, scale_ub) if scale is None else scale)
        values = values.where(values.isfinite(), math.nan)  # Infinity must not saturate.
        return (
            _to_nvfp4(values, scale) if scheme.bits == 4 else Packed(encode(values, scale), scale)
        )
    if not scheme.block:
        return Packed(*quantize(values, scale_ub))

    def largest(magnitudes: Tensor, size: int) -> Tensor:
        padded = F.pad(magnitudes, (0, -magnitudes.shape[-1] % size))
        return padded.unflatten(-1, (-1, size)).amax(-1)

    amax = largest(values.abs(), scheme.block)
    blocks = scale_for(largest(amax.mT, height).mT if height > 1 else amax, scale_ub)
    if setting.ue8m0:
        mantissa, _ = torch.frexp(blocks)
        blocks = torch.where(mantissa == 0.5, blocks, blocks / mantissa)
    packed = Packed(values, rows, blocks.contiguous())
    return packed._replace(codes=encode(values, _spread(packed)))


def _to_nvfp4(values: Tensor, scale: Tensor) -> Packed:
    groups = (values * scale.reciprocal()).unflatten(-1, (-1, SCHEMES["nvfp4"].block))
    blocks = encode(groups.abs().amax(-1), scale.new_full((), E2M1_MAX))
    size = (groups.abs() * blocks.float().reciprocal()[..., None]).clamp_(max=E2M1_MAX)
    size = size.where(blocks.float()[..., None] > 0, 0)
    # Magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2. `round` takes ties to even.
    index = torch.where(
        size < 2,
        (size * 2).round(),
        torch.where(size < 4, size.round() + 2, (size / 2).round() + 4),
    )
    nibbles = (index + 8 * (groups < 0)).to(E2M1_PAIRS).flatten(-2)
    return Packed(nibbles[..., ::2] + 16 * nibbles[..., 1::2], scale, blocks)


def _spread(packed: Packed) -> Tensor:
    """The block scale of each element."""
    blocks = (packed.by_row() if packed.codes.ndim > 1 else packed).blocks
    assert blocks is not None
    width = SCHEMES["nvfp4" if packed.codes.dtype == E2M1_PAIRS else "blockwise"].block
    return blocks.float().repeat_interleave(width, -1)[..., : packed.shape[-1]]


def _unscaled(packed: Packed) -> Tensor:
    """fp32 values in units of the row's scale."""
    codes = packed.codes
    if codes.dtype == E2M1_PAIRS:
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
        index = (nibbles % 8).float()
        size = torch.where(index < 4, index / 2, torch.where(index < 7, index - 2, E2M1_MAX))
        codes = torch.where(nibbles < 8, size, -size)
    return codes.float() if packed.blocks is None else codes.float() * _spread(packed)


def dequantize(
    codes: Tensor, scale: Tensor, blocks: Tensor | None = None, input_scale: Tensor | None = None
) -> Tensor:
    """The fp32 values of the fields of a `Packed`."""
    return _unscaled(Packed(codes, scale, blocks)) * scale


def epilogue(
    products: Sequence[Tensor], activation: str | None, gated: bool, residual: Tensor | None
) -> list[Tensor]:
    activate = ACTIVATIONS[activation] if activation else lambda y: y
    outputs = [activate(products[0]) * products[1]] if gated else [*map(activate, products)]
    return outputs if residual is None else [outputs[0] + residual.reshape(outputs[0].shape)]


def tokens_by_expert(
    ends: Tensor | None, owners: Tensor | None
) -> Iterator[tuple[int, slice | Tensor]]:
    """Each expert that has tokens, and an index of them. It reads the tensors on the host."""
    if ends is not None:
        stops = ends.tolist()
        for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            if start < stop:
                yield expert, slice(start, stop)
    elif owners is not None:
        yield from ((expert, owners == expert) for expert in owners.unique().tolist())


def _product(x: Tensor, x_scale: Tensor | None, weight: Packed) -> Tensor:
    if x_scale is None:
        return x @ dequantize(*weight).T
    # Scales meet first: either alone could overflow a result that is in range.
    return (x @ _unscaled(weight).T).mul_((x_scale * weight.scale[:, 0]).clamp_(max=FLOAT32_MAX))


@torch.no_grad()
def linear(problem: Problem, operands: Operands) -> list[Tensor]:
    x, x_scale = operands.x, operands.x_scale
    if problem.prequantized and x_scale is not None:
        x = _unscaled(Packed(x, x_scale, operands.x_blocks))
    elif problem.scheme.quantizes_input:
        quantized = quantize_input(x, problem.setting, x_scale)
        x, x_scale = _unscaled(quantized), quantized.scale
    else:
        x, x_scale = x.float(), None
    products = []
    with torch.autocast(x.device.type, enabled=False):
        for weight, bias in zip(operands.weights, operands.biases, strict=True):
            if problem.experts:  # Tokens past the last end belong to none.
                y = x.new_zeros((len(x), weight.shape[-2]))
                for expert, rows in tokens_by_expert(operands.ends, operands.owners):
                    scale = None if x_scale is None else x_scale[rows]
                    y[rows] = _product(x[rows], scale, weight.expert(expert))
                bias = None if bias is None else bias[operands.owners]
            else:
                y = _product(x, x_scale, weight)
            products.append(y if bias is None else y.add_(bias))
    outputs = epilogue(products, problem.activation, problem.gated, operands.residual)
    return [y.to(problem.dtype) for y in outputs]


def add_rms_norm(
    y: Tensor, bias: Tensor | None, residual: Tensor, weight: Tensor | None, eps: float,
    dtype: torch.dtype, residual_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The normed value, and the new residual from which it is computed."""
    total = ((y.float() if bias is None else y.float() + bias) + residual).to(residual_dtype)
    normed = F.rms_norm(total.float(), y.shape[-1:], eps=eps)
    return (normed if weight is None else normed * weight).to(dtype), total
