"""Bias, residual and RMSNorm in one pass over each token."""

import triton
import triton.language as tl


@triton.jit
def _add(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The sum, rounded as it is stored: the next layer's residual is what gets normalized."""
    inside = columns < WIDTH
    values = tl.load(y + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    values += tl.load(residual + columns, inside, 0.0).to(tl.float32)
    return values.to(total.dtype.element_ty).to(tl.float32)


@triton.jit
def fp8_add_rms_norm(
    y: tl.tensor,  # float [M, WIDTH]
    bias: tl.tensor,  # float [WIDTH], or None
    residual: tl.tensor,  # float [M, WIDTH]
    weight: tl.tensor,  # float [WIDTH], or None
    normed: tl.tensor,  # written: float [M, WIDTH]
    total: tl.tensor,  # written: float [M, WIDTH], the new residual
    eps: tl.tensor,  # fp32
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,  # columns that are held at a time
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    y, residual, normed, total = y + row, residual + row, normed + row, total + row
    values = _add(y, bias, residual, total, tl.arange(0, CHUNK), WIDTH)
    squares = tl.sum(values * values)
    for start in range(CHUNK, WIDTH, CHUNK):
        more = _add(y, bias, residual, total, start + tl.arange(0, CHUNK), WIDTH)
        squares += tl.sum(more * more)
    factor = tl.rsqrt(squares / WIDTH + eps)
    for start in range(0, WIDTH, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        if WIDTH > CHUNK:  # Otherwise the row is still in registers.
            values = _add(y, bias, residual, total, columns, WIDTH)
        tl.store(total + columns, values.to(total.dtype.element_ty), columns < WIDTH)
        scaled = values * factor
        if weight is not None:
            scaled *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(normed + columns, scaled.to(normed.dtype.element_ty), columns < WIDTH)
