// What Python passes. The structs mirror `structs.py`.
#pragma once

#include "vectors.h"

enum Dtype { FLOAT, BFLOAT16, HALF };
enum Activation { IDENTITY, RELU, SILU, GELU, GELU_TANH };

struct Problem {
  int64_t K, weights, Ns[3], bias_dtypes[3], block_rows, input_dtype, dtype, residual_dtype;
  int64_t quantizes, rotation, activation, gated, norm, centered, norm_weight_dtype, norm_bias_dtype;
  double scale_ub, eps, norm_offset;
};

struct Layer {
  const uint8_t* codes;
  const float* scale;
  const void *block_scales, *bias;
  void* output;
};

struct Call {
  int64_t M, sample_M, threads;
  const void *x, *residual, *norm_weight, *norm_bias;
  const float* tensor_scale;
  const float* x_scales;  // for an input that was quantized already, and comes as its values
  Layer layers[3];
};

INLINE int itemsize(int64_t dtype) { return dtype == FLOAT ? 4 : 2; }

// The next `count` elements of a tensor, or LANES of them if there are more. Zeros fill the rest.
INLINE Floats read(const void* tensor, int64_t dtype, int64_t first, int64_t count) {
  const char* from = static_cast<const char*>(tensor) + first * itemsize(dtype);
  char last[sizeof(Floats)];
  if (__builtin_expect(count < LANES, 0)) {
    std::memset(last, 0, sizeof last);
    from = static_cast<const char*>(std::memcpy(last, from, count * itemsize(dtype)));
  }
  if (dtype == FLOAT) return load(from);
  return dtype == HALF ? from_fp16(load<Halves>(from)) : from_bf16(load<Halves>(from));
}

INLINE void write(Floats values, void* tensor, int64_t dtype, int64_t first, int64_t count) {
  char *target = static_cast<char*>(tensor) + first * itemsize(dtype), last[sizeof(Floats)];
  char* to = count < LANES ? last : target;
  if (dtype == FLOAT) store(to, values);
  else store(to, dtype == HALF ? to_fp16(values) : to_bf16(values));
  if (__builtin_expect(count < LANES, 0)) std::memcpy(target, last, count * itemsize(dtype));
}
