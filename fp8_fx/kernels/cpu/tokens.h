// Prepare one token: read it, apply a norm, rotate it, and round it to codes.
#pragma once

#include "weights.h"

// A token's buffer has whole chunks, and zeros after its K values.
inline int64_t padded(int64_t K) { return round_up(K, CHUNK); }

// As integers, magnitudes keep their order and NaN is the largest, so a max keeps it.
INLINE float amax_of(const float* values, int64_t count) {
  auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints largest = {};
  for (int64_t k = 0; k < count; k += LANES) largest = larger(largest, load<Ints>(values + k) & 0x7FFFFFFF);
  return bits_as<float>(reduce(largest, larger));
}

INLINE float scale_for(float amax, float scale_ub) {
  if (amax <= FLT_MAX) amax = std::min(amax, scale_ub);
  constexpr float floor = 0x1p-117f * LARGEST / 448.0f;
  return (amax < floor ? floor : amax) / LARGEST;
}

// The sum of `term(value)`, with doubles between chunks so that a long row loses no bits.
template <class Term> INLINE double sum_over(const float* token, int64_t K, Term term) {
  double sum = 0;
  int64_t k = 0;
  for (; k + CHUNK <= K; k += CHUNK) {
    Floats part = {};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) part += term(load(token + k + i));
    sum += sum_of(part);
  }
  for (; k < K; k++) sum += term(token[k]);
  return sum;
}

inline void normalize(const Problem& p, const Call& c, int64_t m, float* token) {
  const int64_t K = p.K, first = m / c.sample_M * K;
  float mean = p.centered ? sum_over(token, K, [](auto x) { return x; }) / K : 0;
  float squares = sum_over(token, K, [&](auto x) { return (x - mean) * (x - mean); });
  float factor = 1.0f / std::sqrt(squares / K + float(p.eps)), offset = p.norm_offset;
  for (int64_t k = 0; k < K; k += LANES) {
    Floats weight = c.norm_weight ? read(c.norm_weight, p.norm_weight_dtype, first + k, K - k) : all(1.0f);
    Floats bias = c.norm_bias ? read(c.norm_bias, p.norm_bias_dtype, first + k, K - k) : Floats{};
    store(token + k, (load(token + k) - mean) * factor * (weight + offset) + bias);
  }
  std::fill(token + K, token + round_up(K, LANES), 0.0f);
}

// One stage of the rotation, on each four values that lie STRIDE apart.
template <int STRIDE> INLINE void rotate_stage(float* token, int64_t K) {
  if constexpr (4 * STRIDE <= LANES) {
    for (int64_t k = 0; k < K; k += LANES) {
      Floats values = load(token + k), other = partners<STRIDE>(values);
      store(token + k, (values + other) + partners<2 * STRIDE>(values - other));
    }
  } else {
    constexpr int WIDTH = std::min(STRIDE, LANES);
    typedef float Part __attribute__((vector_size(4 * WIDTH)));
    for (int64_t first = 0; first < K; first += 4 * STRIDE)
      UNROLL for (int i = 0; i < STRIDE; i += WIDTH) {
        Part* at = reinterpret_cast<Part*>(token + first + i);
        Part &out_a = at[0], &out_b = at[STRIDE / WIDTH], &out_c = at[2 * STRIDE / WIDTH], &out_d = at[3 * STRIDE / WIDTH];
        Part a = out_a, b = out_b, c = out_c, d = out_d;
        out_a = (a + b) + (c - d), out_b = (a + b) - (c - d);
        out_c = (c + d) + (a - b), out_d = (c + d) - (a - b);
      }
  }
}

// The rotation of `formats/int8.py`. It returns the factor by which the values have shrunk.
inline float rotate_and_shrink(float* token, int64_t K, int64_t group) {
  if (CODE != INT8 || group == 1) return 1.0f;
  for (int64_t k = 0; k < K; k += LANES) store(token + k, load(token + k) * (1.0f / group));
  rotate_stage<1>(token, K);
  rotate_stage<4>(token, K);
  if (group >= 64) rotate_stage<16>(token, K);
  if (group >= 256) rotate_stage<64>(token, K);
  return std::sqrt(float(group));
}

INLINE Floats spoil_infinities(Floats values, Floats scaled) {  // They must not saturate.
  return magnitude(values) <= FLT_MAX ? scaled : all(NAN);
}

// Replace each value with its code times its block scale. `scales` gets those, unless it is null.
inline void round_blocks(float* token, int64_t K, float scale_ub, float* scales) {
  for (int64_t first = 0; first < K; first += BLOCK) {
    float* block = token + first;
    int64_t count = std::min<int64_t>(BLOCK, K - first);
    float amax = amax_of(block, count), scale;
    if (BLOCK_SCALE == E4M3) scale = round_and_saturate<E4M3>(all(amax * (1.0f / LARGEST)))[0];
    else scale = scale_for(amax, scale_ub);
    if (POWER_OF_TWO && scale <= FLT_MAX) scale = bits_as<float>((bits_as<uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
    if (scales) scales[first / BLOCK] = scale;
    float inverse = scale == 0 ? 0.0f : 1.0f / scale;
    for (int64_t k = 0; k < count; k += LANES) store(block + k, round_and_saturate<CODE>(load(block + k) * inverse) * scale);
  }
}

// Round a token in place, and return its row scale.
inline float quantize(const Problem& p, const Call& c, float* token, float* block_scales) {
  const int64_t K = p.K;
  float shrink = rotate_and_shrink(token, K, p.rotation), scale = 1.0f;
  if (c.tensor_scale) scale = *c.tensor_scale;
  else if (!BLOCK_SIZE) scale = scale_for(amax_of(token, K), p.scale_ub / shrink);
  float inverse = 1.0f / scale;
  for (int64_t k = 0; k < K; k += LANES) {
    Floats values = load(token + k), scaled = spoil_infinities(values, values * inverse);
    store(token + k, BLOCK_SIZE ? scaled : round_and_saturate<CODE>(scaled));
  }
  if (BLOCK_SIZE) round_blocks(token, K, p.scale_ub, block_scales);
  // Integer products know no NaN, so the scale must spoil a bad row.
  return CODE == INT8 && !(scale <= FLT_MAX) ? NAN : scale * shrink;
}

// Move huge and tiny values away from the ends of fp32, so that a sum leaves its range only if the
// result does. It returns the factor that undoes this.
inline float bring_into_range(float* token, int64_t K, float* block_scales) {
  float amax = amax_of(token, K);
  float factor = amax > 0x1p64f ? 0x1p-32f : amax < 0x1p-64f ? 0x1p32f : 1.0f;
  if (factor == 1.0f) return 1.0f;
  for (int64_t k = 0; k < K; k += LANES) store(token + k, load(token + k) * factor);
  for (int64_t k = 0; k < K && block_scales; k += BLOCK) block_scales[k / BLOCK] *= factor;
  return 1.0f / factor;
}

// Write token m as the floats that the products take, and return its row scale. If this quantizes,
// `block_scales` gets the scales that are in those floats, unless it is null.
inline float prepare_token(const Problem& p, const Call& c, int64_t m, float* token, float* block_scales = nullptr) {
  const int64_t K = p.K;
  for (int64_t k = 0; k < padded(K); k += LANES) store(token + k, k < K ? read(c.x, p.input_dtype, m * K + k, K - k) : Floats{});
  if (p.norm) normalize(p, c, m, token);
  float scale = c.x_scales ? c.x_scales[m] : p.quantizes ? quantize(p, c, token, block_scales) : 1.0f;
  if (BLOCK_SIZE || !p.quantizes) scale *= bring_into_range(token, K, block_scales);
  order_like_weights(token, padded(K));
  return scale;
}
