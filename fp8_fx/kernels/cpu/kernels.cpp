// The CPU's kernels. `build.py` builds this file for one format at a time, and defines:
//   CODE and BLOCK_SCALE  the element types, such as E4M3; NONE if there are no block scales
//   BLOCK_SIZE            inputs that share a block scale
//   POWER_OF_TWO          block scales are rounded up to one
// Values are worked on 16 at a time: with AVX2 where there is that, else with portable vectors.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__) && defined(__F16C__) && defined(__FMA__) && !defined(PORTABLE)
#include <immintrin.h>
#define HAS_AVX2
#endif

namespace {

enum Element { NONE, E4M3, E2M1, INT8, E8M0, FP32 };
enum Dtype { FLOAT, BFLOAT16, HALF };
enum Activation { IDENTITY, RELU, SILU, GELU, GELU_TANH };

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

constexpr int PACKING = CODE == E2M1 ? 2 : 1;
constexpr float LARGEST = CODE == E2M1 ? 6.0f : CODE == INT8 ? 127.0f : 448.0f;
// Decoding is cheapest to a power of two less than the value. Sums are multiplied by this.
constexpr float GAIN = CODE == E4M3 ? 256.0f : 1.0f;

template <class To, class From> To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// No conversion passes through a subnormal fp32 number: `torch.set_flush_denormal` makes those zero.
float from_half(uint32_t h) {
  uint32_t exponent = h & 0x7C00;
  float size = bits_as<float>(((h & 0x7FFF) << 13) + ((exponent == 0x7C00 ? 224 : 112) << 23));
  size = exponent ? size : float(int32_t(h & 0x3FF)) * 0x1p-24f;
  return bits_as<float>(bits_as<uint32_t>(size) | (h & 0x8000) << 16);
}

// To the nearest multiple of the step that a float with `mantissa` bits has there, ties to even.
inline float round_to(float value, int mantissa, float smallest_normal) {
  float size = std::fabs(value);
  float binade = bits_as<float>(bits_as<uint32_t>(std::max(size, smallest_normal)) & 0x7F800000);
  float big = binade * float(1 << (23 - mantissa));
  return std::copysign((size + big) - big, value);
}

uint16_t to_half(float value) {
  uint16_t sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  if (!(std::fabs(value) < 65520.0f)) return sign | (value != value ? 0x7E00 : 0x7C00);
  float size = std::fabs(round_to(value, 10, 0x1p-14f));
  return sign | (size < 0x1p-14f ? int32_t(size * 0x1p24f) : (bits_as<int32_t>(size) >> 13) - (112 << 10));
}

uint16_t to_bfloat16(float value) {
  uint32_t word = bits_as<uint32_t>(value);
  return value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}

void read(const void* source, int64_t dtype, int64_t first, int64_t count, float* to) {
  const uint16_t* halves = static_cast<const uint16_t*>(source) + first;
  if (dtype == FLOAT) std::memcpy(to, static_cast<const float*>(source) + first, count * 4);
  if (dtype == HALF) for (int64_t i = 0; i < count; i++) to[i] = from_half(halves[i]);
  if (dtype == BFLOAT16) for (int64_t i = 0; i < count; i++) to[i] = bits_as<float>(uint32_t(halves[i]) << 16);
}

void write(const float* from, void* target, int64_t dtype, int64_t first, int64_t count) {
  uint16_t* halves = static_cast<uint16_t*>(target) + first;
  if (dtype == FLOAT) std::memcpy(static_cast<float*>(target) + first, from, count * 4);
  if (dtype == HALF) for (int64_t i = 0; i < count; i++) halves[i] = to_half(from[i]);
  if (dtype == BFLOAT16) for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat16(from[i]);
}

// The value of the nearest code. It saturates, and keeps NaN.
template <Element Type> inline float to_code(float value) {
  constexpr float limit = Type == E4M3 ? 448.0f : LARGEST;
  value = value > limit ? limit : value < -limit ? -limit : value;
  if (Type == INT8) return round_to(value, 7, 128.0f);
  return Type == E2M1 ? round_to(value, 1, 1.0f) : round_to(value, 3, 0x1p-6f);
}

// As integers, magnitudes keep their order and NaN is the largest, so a max keeps it.
inline float amax_of(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; i++) largest = std::max(largest, bits_as<int32_t>(values[i]) & 0x7FFFFFFF);
  return bits_as<float>(largest);
}

inline float scale_for(float amax, float scale_ub) {
  if (amax <= FLT_MAX) amax = std::min(amax, scale_ub);
  constexpr float floor = 0x1p-117f * LARGEST / 448.0f;
  return (amax < floor ? floor : amax) / LARGEST;
}

struct ByteScales {
  float values[256];
  ByteScales() {
    for (uint32_t b = 0; b < 256; b++) {
      float e4m3 = (b & 0x7F) == 0x7F ? NAN : from_half((b & 0x80) << 8 | (b & 0x7F) << 7) * 256;
      values[b] = BLOCK_SCALE == E4M3 ? e4m3 : b == 255 ? NAN : std::ldexp(1.0f, int(b) - 127);
    }
  }
} const BYTE_SCALES;

struct Sixteen { Floats low, high; };

// 16 codes, divided by GAIN. NaN codes read as 480: their row's scale is NaN.
inline Sixteen decode(const uint8_t* codes) {
#ifdef HAS_AVX2
  if (CODE == INT8) {
    auto eight = [&](int first) {
      __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + first));
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    };
    return {eight(0), eight(8)};
  }
  __m128i low, high;  // as fp16
  if (CODE == E4M3) {
    __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    wide = _mm256_and_si256(_mm256_slli_epi16(wide, 7), _mm256_set1_epi16(int16_t(0xBF80)));
    low = _mm256_castsi256_si128(wide), high = _mm256_extracti128_si256(wide, 1);
  } else {  // The upper byte of an fp16 holds all of an e2m1.
    __m128i table = _mm_set_epi64x(int64_t(0xC6C4C2C0BEBCB880), 0x464442403E3C3800);
    __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes));
    __m128i nibbles = _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4)), _mm_set1_epi8(15));
    __m128i upper = _mm_shuffle_epi8(table, nibbles), zero = _mm_setzero_si128();
    low = _mm_unpacklo_epi8(zero, upper), high = _mm_unpackhi_epi8(zero, upper);
  }
  return {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)};
#else
  Floats halves[2];
  for (int half = 0; half < 2; half++) {
    Words w;
    for (int i = 0; i < 8; i++) w[i] = codes[(8 * half + i) / PACKING];
    if (CODE == E2M1) w = (w >> Words{0, 4, 0, 4, 0, 4, 0, 4}) << 4;
    // The exponent and mantissa move to their places in fp32, and the exponent gets its bias.
    constexpr uint32_t ONE = 1 << 23, BIAS = CODE == E2M1 ? 126 : 112;
    Words moved = CODE == E2M1 ? (w & 0x70) << 18 : (w & 0x7F) << 20;
    // A subnormal code is read with the exponent 1, and then loses the leading one of that.
    Words subnormal = Words(moved < ONE);
    Floats size = Floats(moved + BIAS * ONE + (subnormal & ONE)) - Floats(subnormal & ((BIAS + 1) * ONE));
    halves[half] = Floats(Words(size) | (w & 0x80) << 24);
    for (int i = 0; i < 8 && CODE == INT8; i++) halves[half][i] = int8_t(w[i]);
  }
  return {halves[0], halves[1]};
#endif
}

inline Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef HAS_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Floats load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

}  // namespace

// These two mirror `structs.py`.
struct Problem {
  int64_t K, weights, Ns[3], bias_dtypes[3], block_rows, input_dtype, dtype, residual_dtype;
  int64_t quantizes, rotation, activation, gated, norm, centered, norm_weight_dtype, norm_bias_dtype;
  double scale_ub, eps, norm_offset;
};

struct Call {
  int64_t M, sample_M, threads;
  const void *x, *residual, *norm_weight, *norm_bias;
  const float* tensor_scale;
  struct { const uint8_t* codes; const float* scale; const void *block_scales, *bias; void* output; } layers[3];
};

namespace {

inline int64_t padded(int64_t K) { return (K + 15) / 16 * 16; }

void normalize(const Problem& p, const Call& c, int64_t m, float* row) {
  double sum = 0, squares = 0;
  for (int64_t k = 0; k < p.K && p.centered; k++) sum += row[k];
  float mean = sum / p.K;
#pragma omp simd reduction(+ : squares)
  for (int64_t k = 0; k < p.K; k++) squares += (row[k] - mean) * (row[k] - mean);
  float factor = 1.0f / std::sqrt(float(squares) / p.K + float(p.eps));
  std::vector<float> weight(p.K, 1.0f), bias(p.K, 0.0f);
  if (c.norm_weight) read(c.norm_weight, p.norm_weight_dtype, m / c.sample_M * p.K, p.K, weight.data());
  if (c.norm_bias) read(c.norm_bias, p.norm_bias_dtype, m / c.sample_M * p.K, p.K, bias.data());
  float offset = p.norm_offset;
  for (int64_t k = 0; k < p.K; k++) row[k] = (row[k] - mean) * factor * (weight[k] + offset) + bias[k];
}

// The rotation of `formats/int8.py`. It returns the factor by which the values have shrunk.
float rotate_and_shrink(float* row, int64_t K, int64_t group) {
  float shrink = 1.0f;
  for (int64_t k = 0; k < K && group > 1; k++) row[k] *= 1.0f / group;
  for (int64_t stride = 1; stride < group; stride *= 4, shrink *= 2.0f)
    for (int64_t first = 0; first < K; first += 4 * stride)
      for (float* v = row + first; v < row + first + stride; v++) {
        float a = v[0], b = v[stride];
        float c = v[2 * stride], d = v[3 * stride];
        v[0] = (a + b) + (c - d), v[stride] = (a + b) - (c - d);
        v[2 * stride] = (c + d) + (a - b), v[3 * stride] = (c + d) - (a - b);
      }
  return shrink;
}

// Write one token's codes times their block scales, as floats, and return its row scale.
float quantize(const Problem& p, const Call& c, int64_t m, float* row) {
  const int64_t K = p.K;
  read(c.x, p.input_dtype, m * K, K, row);
  std::fill(row + K, row + padded(K), 0.0f);
  if (p.norm) normalize(p, c, m, row);
  if (!p.quantizes) {  // A huge input is shrunk, so that the sum overflows only if the result does.
    if (!(amax_of(row, K) > 0x1p64f)) return 1.0f;
    for (int64_t k = 0; k < K; k++) row[k] *= 0x1p-32f;
    return 0x1p32f;
  }
  float shrink = rotate_and_shrink(row, K, p.rotation), scale = 1.0f;
  if (c.tensor_scale) scale = *c.tensor_scale;
  else if (!BLOCK_SIZE) scale = scale_for(amax_of(row, K), p.scale_ub / shrink);
  float inverse = 1.0f / scale;
  // Infinity must spoil its row, not saturate.
  for (int64_t k = 0; k < K; k++) row[k] = std::fabs(row[k]) <= FLT_MAX ? row[k] * inverse : NAN;
  for (int64_t first = 0; first < K; first += BLOCK_SIZE ? BLOCK_SIZE : K) {
    float *block = row + first, size = 1.0f;
    int64_t count = BLOCK_SIZE ? std::min<int64_t>(BLOCK_SIZE, K - first) : K;
    if (BLOCK_SCALE == E4M3) size = to_code<E4M3>(amax_of(block, count) * (1.0f / LARGEST));
    else if (BLOCK_SIZE) size = scale_for(amax_of(block, count), p.scale_ub);
    if (POWER_OF_TWO && size <= FLT_MAX) size = bits_as<float>((bits_as<uint32_t>(size) + 0x7FFFFF) & 0x7F800000);
    inverse = size == 0 ? 0.0f : 1.0f / size;
    for (int64_t k = 0; k < count; k++) block[k] = to_code<CODE>(block[k] * inverse) * size;
  }
  return scale * shrink;
}

// One row of a weight.
struct Row {
  const uint8_t *codes, *block_scales;

  Row() = default;
  Row(const Problem& p, const Call& c, int which, int64_t n) {
    constexpr int64_t size = BLOCK_SIZE ? BLOCK_SIZE : 1;
    int64_t block = n / p.block_rows * ((p.K + size - 1) / size);
    codes = c.layers[which].codes + n * (p.K / PACKING);
    block_scales = static_cast<const uint8_t*>(c.layers[which].block_scales);
    if (BLOCK_SIZE) block_scales += block * (BLOCK_SCALE == FP32 ? 4 : 1);
  }

  // Inputs k to k + 16. `count` is less where the row ends before that.
  inline Sixteen values(uint64_t k, int64_t count = 16) const {
    uint8_t last[16] = {};
    if (count < 16) std::memcpy(last, codes + k / PACKING, count / PACKING);
    Sixteen w = decode(count < 16 ? last : codes + k / PACKING);
    if (!BLOCK_SIZE) return w;
    uint64_t block = k / (BLOCK_SIZE ? BLOCK_SIZE : 1);
    float scale = BLOCK_SCALE == FP32 ? reinterpret_cast<const float*>(block_scales)[block]
                                      : BYTE_SCALES.values[block_scales[block]];
    return {w.low * scale, w.high * scale};
  }
};

constexpr int ROWS = 4, STRIP = 16;

// The sums of TOKENS tokens with ROWS rows. `sums` has STRIP for each token.
template <int TOKENS> void multiply(const Row* rows, const float* x, int64_t K, float* sums) {
  Floats totals[TOKENS][ROWS] = {};
  const int64_t stride = padded(K);
  auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++) {
      Sixteen w = rows[r].values(k, count);
#pragma GCC unroll 4
      for (int t = 0; t < TOKENS; t++) {
        totals[t][r] = multiply_add(w.low, load(x + t * stride + k), totals[t][r]);
        totals[t][r] = multiply_add(w.high, load(x + t * stride + k + 8), totals[t][r]);
      }
    }
  };
  int64_t k = 0;
  for (; k + 16 <= K; k += 16) {
    // Rows are short streams, which the processor is slow to notice. The next ones follow these.
    __builtin_prefetch(rows[0].codes + (ROWS * K + ROWS * k) / PACKING);
    step(k, 16);
  }
  if (k < K) step(k, K - k);
  for (int t = 0; t < TOKENS; t++)
    for (int r = 0; r < ROWS; r++) {
      Floats v = totals[t][r];
      sums[t * STRIP + r] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
}

// Scales meet first: either alone could overflow a result that is in range.
void scale_and_bias(const Problem& p, const Call& c, int which, int64_t n, int count, float x_scale, float* y) {
  float bias[STRIP] = {};
  if (c.layers[which].bias) read(c.layers[which].bias, p.bias_dtypes[which], n, count, bias);
  for (int i = 0; i < count; i++) {
    float scale = x_scale * c.layers[which].scale[n + i];
    y[i] = y[i] * (scale > FLT_MAX ? FLT_MAX : scale) * GAIN + bias[i];
  }
}

inline float activate(float y, int64_t activation) {
  switch (activation) {
    case RELU: return y < 0 ? 0.0f : y;
    case SILU: return y / (1.0f + std::exp(-y));
    case GELU: return 0.5f * y * (1.0f + std::erf(y * 0.70710678118654752f));
    case GELU_TANH: return y / (1.0f + std::exp(-1.5957691216057308f * y * (1.0f + 0.044715f * y * y)));
    default: return y;
  }
}

// From up to STRIP sums of token m, and a gate's second ones, to stored outputs.
void finish(const Problem& p, const Call& c, int which, int64_t m, int64_t n, int count, float x_scale, float* y, float* up) {
  scale_and_bias(p, c, which, n, count, x_scale, y);
  if (p.gated) scale_and_bias(p, c, 1, n, count, x_scale, up);
  float residual[STRIP] = {};
  if (c.residual) read(c.residual, p.residual_dtype, m * p.Ns[which] + n, count, residual);
  for (int i = 0; i < count; i++) y[i] = activate(y[i], p.activation) * (p.gated ? up[i] : 1.0f) + residual[i];
  write(y, c.layers[which].output, p.dtype, m * p.Ns[which] + n, count);
}

}  // namespace

extern "C" {

// For few tokens, everything: each thread takes strips of rows, and reads each weight once.
void linear(const Problem* problem, const Call* call) {
  const Problem& p = *problem;
  const Call& c = *call;
  const int64_t stride = padded(p.K);
  std::vector<float> x(c.M * stride), x_scales(c.M);
  for (int64_t m = 0; m < c.M; m++) x_scales[m] = quantize(p, c, m, &x[m * stride]);
#pragma omp parallel num_threads(c.threads) if (p.K * p.Ns[0] > 1 << 15)
  {
    std::vector<float> sums(2 * c.M * STRIP);
    for (int output = 0; output < (p.gated ? 1 : p.weights); output++) {
      const int64_t N = p.Ns[output];
#pragma omp for schedule(static) nowait
      for (int64_t n = 0; n < N; n += STRIP) {
        int count = std::min<int64_t>(STRIP, N - n);
        for (int half = 0; half <= p.gated; half++)
          for (int first = 0; first < count; first += ROWS) {
            Row rows[ROWS];  // Past the last row, that one is read again.
            for (int r = 0; r < ROWS; r++) rows[r] = Row(p, c, output + half, std::min(n + first + r, N - 1));
            float* to = &sums[half * c.M * STRIP + first];
            int64_t m = 0;
            for (; m + 2 <= c.M; m += 2) multiply<2>(rows, &x[m * stride], p.K, to + m * STRIP);
            if (m < c.M) multiply<1>(rows, &x[m * stride], p.K, to + m * STRIP);
          }
        for (int64_t m = 0; m < c.M; m++)
          finish(p, c, output, m, n, count, x_scales[m], &sums[m * STRIP], &sums[(c.M + m) * STRIP]);
      }
    }
  }
}

// For many tokens, PyTorch multiplies what the next two write, and the third finishes.
// `x` is [M, K], and `values` is [count, K], each with K rounded up to 16.
void quantize_tokens(const Problem* p, const Call* c, float* x, float* x_scales) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t m = 0; m < c->M; m++) x_scales[m] = quantize(*p, *c, m, x + m * padded(p->K));
}

void decode_rows(const Problem* p, const Call* c, int64_t which, int64_t first, int64_t count, float* values) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t n = 0; n < count; n++) {
    Row row(*p, *c, which, first + n);
    for (int64_t k = 0; k < p->K; k += 16) {
      Sixteen w = k + 16 <= p->K ? row.values(k) : row.values(k, p->K - k);
      std::memcpy(values + n * padded(p->K) + k, &w, sizeof w);
    }
  }
}

// `sums` and `up` are [M, count].
void finish_rows(const Problem* p, const Call* c, int64_t which, int64_t first, int64_t count, const float* x_scales, float* sums, float* up) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t m = 0; m < c->M; m++)
    for (int64_t n = 0; n < count; n += STRIP) {
      int64_t at = m * count + n;
      finish(*p, *c, which, m, first + n, std::min<int64_t>(STRIP, count - n), x_scales[m], sums + at, up + at);
    }
}

}  // extern "C"
