"""The ATen products that run the quantized op when they meet an `FP8Weight`.

Each returns NotImplemented for a form that it does not know, which then sees dequantized values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx import ops
from fp8_fx.compat.tensors import OpOverload, operator_name
from fp8_fx.formats.format import E4M3, FLOATS, Quantized
from fp8_fx.kernels.problem import contiguous_strides
from fp8_fx.ops import attention
from fp8_fx.ops.products import FORMS, Product, product_of
from fp8_fx.weights.eager import is_converted
from fp8_fx.weights.packing import find_window, oriented

if TYPE_CHECKING:
    from fp8_fx.weights.tensor import FP8Weight


def _matrix_of(weight: "FP8Weight", stacked: bool) -> Quantized | None:
    """What a view as [inputs, outputs] shows, if that is whole channels of one matrix or of all."""
    shape, stride, offset = weight.view_layout
    quantized = weight.quantized
    stored_shape = oriented(quantized.shape, weight.transposed)
    is_stack, shows_stack = len(stored_shape) == 3, _shows_stack(weight)
    if stacked != shows_stack or (stacked and not is_stack):
        return None
    if is_stack and not stacked:  # The view lies in one expert.
        stored_shape = stored_shape[1:]
        expert, offset = divmod(offset, math.prod(stored_shape))
        quantized = quantized.expert(expert)
    dimensions = len(stored_shape)
    # From here on, the view is [outputs, inputs].
    shape, stride = oriented(shape[-dimensions:], True), oriented(stride[-dimensions:], True)
    if weight.transposed and not is_stack and shape[1] < stored_shape[0]:
        N = stored_shape[1]  # One of DBRX's experts uses a range of the inputs. The op copies it.
        first_input, first_output = divmod(offset, N)
        has_all_outputs = shape[0] == N and stride == (1, N) and first_output == 0
        return quantized.inputs(first_input, first_input + shape[1]) if has_all_outputs else None
    window = find_window(stored_shape, contiguous_strides(stored_shape), offset, shape, stride)
    if window is None or window.transposed != weight.transposed:
        return None
    return quantized.channels(window.start, window.stop)


def _launch(product: Product, stacked: bool) -> Any:
    x, weight, bias = product.x, product.operand, product.bias
    quantized = _matrix_of(weight, stacked) if is_converted(weight) else None
    if quantized is None or x.dtype not in (weight.dtype, E4M3.dtype) or weight.dtype not in FLOATS:
        return NotImplemented
    if not product.plain or (bias is not None and bias.shape != weight.shape[1:]):
        return NotImplemented
    # A linear's output is dense for a sparse input too.
    if x.layout != torch.strided and not x.is_mkldnn:
        x = x.to_dense()
    return ops.linear(
        x=x.dequantize() if is_converted(x) else x,
        codes=[quantized.codes],
        scales=[quantized.scale],
        biases=[bias],
        weights=[None],
        block_scales=None if quantized.block_scales is None else [quantized.block_scales],
        ends=product.ends,
        input_scale=quantized.input_scale,
        dtype=weight.dtype,
        **dataclasses.asdict(weight.setting),
    )[0]


def _multiply(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = str(operator_name(func))
    product = product_of(name, args, kwargs)
    left, right = product.x, product.operand
    if is_converted(right) or name not in ("mm", "bmm"):
        return _launch(product, stacked="grouped" in name or _shows_stack(right))
    result = _launch(product._replace(x=right.mT, operand=left.mT), stacked=_shows_stack(left))
    return result if result is NotImplemented else result.mT.contiguous()


def _multiply_vector(func: OpOverload, matrix: Tensor, x: Tensor) -> Any:
    return _launch(Product(x, matrix.mT, flipped=True), stacked=False)


def _shows_stack(weight: Tensor) -> bool:
    """`matmul` may expand one matrix to a batch, and `einsum` makes it a batch of one."""
    if not is_converted(weight) or weight.ndim != 3 or weight.stride(0) == 0:
        return False
    return len(weight) > 1 or (weight.codes.ndim == 3 and len(weight.codes) == 1)


def nested_product(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A linear takes all the tokens of a nested input at once. It must not be decomposed."""
    if operator_name(func) != "linear" or args[0].layout != torch.strided:
        return NotImplemented
    sequences = args[0].unbind()
    tokens = [sequence.reshape(-1, sequence.shape[-1]) for sequence in sequences]
    outputs = F.linear(torch.cat(tokens), *args[1:], **kwargs).split(list(map(len, tokens)))
    pairs = zip(sequences, outputs, strict=True)
    return torch.nested.as_nested_tensor([y.view(*x.shape[:-1], y.shape[-1]) for x, y in pairs])


def _attention(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    try:
        return attention.SPELLED_OUT[operator_name(func)](*args, **kwargs)
    except attention.Unsupported:
        return NotImplemented


PRODUCTS: dict[str | None, Callable[..., Any]] = {
    # The others decompose into these.
    **dict.fromkeys(FORMS.keys() - {"linear", "matmul"}, _multiply),
    **dict.fromkeys(attention.SPELLED_OUT, _attention),
    "mv": _multiply_vector,
}
