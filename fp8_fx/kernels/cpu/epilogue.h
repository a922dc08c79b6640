// From sums to stored outputs: scales, bias, activation, gate and residual.
#pragma once

#include "arguments.h"
#include "elements.h"

// Within two units in the last place, down to exp(-87). It is infinite from exp(88) on.
INLINE Floats exponential(Floats x) {
  Floats bounded = -87.0f > x ? all(-87.0f) : x;
  Floats shifted = multiply_add(bounded, all(1.44269504f), all(0x1.8p23f)), power = shifted - 0x1.8p23f;
  // ln(2) comes in two parts, of which the first times `power` is exact.
  Floats rest = multiply_add(power, all(2.12194440e-4f), multiply_add(power, all(-0.693359375f), bounded));
  Floats series = all(1 / 5040.0f);
  for (float term : {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f}) series = multiply_add(series, rest, all(term));
  Floats result = series * Floats((Words(shifted) << 23) + (127 << 23));
  return x > 88.0f ? all(INFINITY) : x < -87.0f ? Floats{} : result;
}

// Abramowitz and Stegun 26.2.17, as in the GPU's kernel: within 7.5e-8.
INLINE Floats normal_cdf(Floats y) {
  Floats t = 1.0f / multiply_add(magnitude(y), all(0.2316419f), all(1.0f)), series = all(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) series = multiply_add(series, t, all(term));
  Floats tail = exponential(-0.5f * y * y) * (0.3989422804f * t * series);
  return y < 0 ? tail : 1.0f - tail;
}

INLINE Floats activate(Floats y, int64_t activation) {
  switch (activation) {
    case RELU: return y < 0 ? Floats{} : y;
    case SILU: return y / (1.0f + exponential(-y));
    case GELU: return y * normal_cdf(y);
    case GELU_TANH: return y / (1.0f + exponential(-1.5957691216057308f * y * (1.0f + 0.044715f * y * y)));
    default: return y;
  }
}

// The epilogue of LANES channels of one output, from channel n on.
class Epilogue {
 public:
  INLINE Epilogue(const Problem& p, const Call& c, int output, int64_t n)
      : p(p), c(c), output(output), n(n), count(p.Ns[output] - n) {
    for (int half = 0; half <= p.gated; half++) {
      const Layer& layer = c.layers[output + half];
      scales[half] = read(layer.scale, FLOAT, n, count);
      if (layer.bias) biases[half] = read(layer.bias, p.bias_dtypes[output + half], n, count);
    }
  }

  // `up` is a gate's second sums.
  INLINE void finish(int64_t m, float x_scale, Floats sums, Floats up) const {
    Floats y = activate(scale_and_bias(sums, x_scale, 0), p.activation);
    if (p.gated) y *= scale_and_bias(up, x_scale, 1);
    int64_t at = m * p.Ns[output] + n;
    if (c.residual) y += read(c.residual, p.residual_dtype, at, count);
    write(y, c.layers[output].output, p.dtype, at, count);
  }

 private:
  // Scales meet first: either alone could overflow a result that is in range.
  INLINE Floats scale_and_bias(Floats sums, float x_scale, int half) const {
    Floats scale = x_scale * scales[half];
    return sums * (FLT_MAX < scale ? all(FLT_MAX) : scale) * GAIN + biases[half];
  }

  const Problem& p;
  const Call& c;
  const int output;
  const int64_t n, count;
  Floats scales[2] = {}, biases[2] = {};
};
