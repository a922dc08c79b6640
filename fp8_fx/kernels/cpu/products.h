// The kinds of product. Each packs PER_WORD inputs into a word of 32 bits, and has:
//   pack_token  from a prepared token and its block scales to words; it returns what each of its sums starts from
//   pack_row    the same from a weight's row
//   dot         adds the products of two vectors of words to a vector of sums
//   as_floats   the finished sums
// Those that serve few tokens have `add_chunk` too, which multiplies one chunk of a row as it is
// stored with TOKENS tokens that lie `stride` words apart, and `total`, the sum of all lanes.
// All are exact but for the rounding of fp32 sums.
#pragma once

#include "tokens.h"

struct Fp32 {
  static constexpr int PER_WORD = 1;
  static uint32_t pack_token(const float* token, const float*, int64_t K, uint32_t* words) {
    std::memcpy(words, token, padded(K) * sizeof(float));
    return 0;
  }
  static void pack_row(Row row, int64_t K, uint32_t* words) {
    row.decode(K, [&](int64_t k, Pair values) { store(words + k, values.first), store(words + k + LANES, values.second); });
  }
  static INLINE Words dot(Words sums, Words weights, Words x) { return Words(multiply_add(Floats(weights), Floats(x), Floats(sums))); }
  static INLINE Floats as_floats(Words sums) { return Floats(sums); }

  template <int TOKENS> static INLINE void add_chunk(Chunk chunk, const uint32_t* x, int64_t stride, Words (&totals)[TOKENS]) {
    UNROLL for (int first = 0; first < VECTORS; first += GROUP) {
      Floats sums[TOKENS];  // of vectors that have the same block scales
      UNROLL for (int t = 0; t < TOKENS; t++) sums[t] = BLOCK_SIZE ? Floats{} : Floats(totals[t]);
      UNROLL for (int vector = first; vector < first + GROUP; vector += 2) {
        Pair weights = chunk.values(vector);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          const uint32_t* inputs = x + t * stride + vector * LANES;
          sums[t] = multiply_add(weights.second, load(inputs + LANES), multiply_add(weights.first, load(inputs), sums[t]));
        }
      }
      UNROLL for (int t = 0; t < TOKENS; t++)
        totals[t] = Words(BLOCK_SIZE ? multiply_add(sums[t], chunk.scales(first), Floats(totals[t])) : sums[t]);
    }
  }
  static INLINE float total(Words sums, uint32_t) { return sum_of(Floats(sums)); }
};

#if defined(HAS_AVX512) && defined(__AVX512BF16__)
#define HAS_BF16
// For values that are exact in bf16.
struct Bf16 {
  static constexpr int PER_WORD = 2;
  static INLINE Words join(Floats first, Floats second) { return Words(first) >> 16 | (Words(second) & 0xFFFF0000); }
  static uint32_t pack_token(const float* token, const float*, int64_t K, uint32_t* words) {
    for (int64_t k = 0; k < padded(K); k += 2 * LANES) store(words + k / 2, join(load(token + k), load(token + k + LANES)));
    return 0;
  }
  static void pack_row(Row row, int64_t K, uint32_t* words) {
    row.decode(K, [&](int64_t k, Pair values) { store(words + k / 2, join(values.first, values.second)); });
  }
  static INLINE Words dot(Words sums, Words weights, Words x) { return Words(_mm512_dpbf16_ps(__m512(sums), __m512bh(weights), __m512bh(x))); }
  static INLINE Floats as_floats(Words sums) { return Floats(sums); }
};
#endif

#ifdef HAS_AVX2
// int8 codes on both sides. Nothing saturates, and sums may wrap on their way.
struct Integers {
#ifdef HAS_VNNI
  // The instruction takes unsigned weights. So each gets 128 more, and the sums start lower.
  typedef int8_t Code;
  static constexpr int OFFSET = 128;
  static INLINE Words read_weights(const uint8_t* codes) { return load<Words>(codes) ^ 0x80808080; }
  static INLINE Words dot(Words sums, Words weights, Words x) { return add_byte_products(sums, weights, x); }
#else
  // Pairs of products of such large bytes would saturate, so codes are widened.
  typedef int16_t Code;
  static constexpr int OFFSET = 0;
  static INLINE Words read_weights(const uint8_t* codes) { return Words(X86(cvtepi8_epi16)(load<HalfRegister>(codes))); }
  static INLINE Words dot(Words sums, Words weights, Words x) { return sums + Words(X86(madd_epi16)(Register(weights), Register(x))); }
#endif
  static constexpr int PER_WORD = 4 / sizeof(Code), PER_VECTOR = PER_WORD * LANES;

  static uint32_t pack_token(const float* token, const float*, int64_t K, uint32_t* words) {
    typedef Code Codes __attribute__((vector_size(LANES * sizeof(Code))));
    Words total = {};
    for (int64_t k = 0; k < padded(K); k += LANES) {
      Ints codes = Ints(load(token + k) + 0x1.8p23f) - 0x4B400000;
      store(words + k / PER_WORD, __builtin_convertvector(codes, Codes));
      total += Words(codes);
    }
    return -OFFSET * sum_of(total);
  }
  static void pack_row(Row row, int64_t K, uint32_t* words) {
    LastChunk last;
    for (int64_t k = 0; k < K; k += CHUNK) {
      const uint8_t* codes = (k + CHUNK <= K ? row.at(k) : row.end(k, K, last)).codes;
      UNROLL for (int i = 0; i < CHUNK; i += PER_VECTOR) store(words + (k + i) / PER_WORD, read_weights(codes + i));
    }
  }
  static INLINE Floats as_floats(Words sums) { return to_floats(Ints(sums)); }

  template <int TOKENS> static INLINE void add_chunk(Chunk chunk, const uint32_t* x, int64_t stride, Words (&totals)[TOKENS]) {
    UNROLL for (int i = 0; i < CHUNK; i += PER_VECTOR) {
      Words weights = read_weights(chunk.codes + i);
      UNROLL for (int t = 0; t < TOKENS; t++) totals[t] = dot(totals[t], weights, load<Words>(x + t * stride + i / PER_WORD));
    }
  }
  static INLINE float total(Words sums, uint32_t start) { return int32_t(sum_of(sums) + start); }
};

// e2m1 codes on both sides, for few tokens only. Twice such a code is an integer, so a lane's
// eight products are those of bytes. The block scales follow in fp32.
struct Nibbles {
  static constexpr int PER_WORD = 2, OFFSET = 12;  // The offset makes a weight's byte unsigned.
  struct Inputs { Words even, odd, start; Floats scales; };  // one chunk of a token

  static uint32_t pack_token(const float* token, const float* block_scales, int64_t K, uint32_t* words) {
    for (int64_t k = 0; k < K; k += CHUNK) {
      Inputs inputs = {};
      for (int lane = 0; lane < LANES && k + lane * VECTORS < K; lane++) inputs.scales[lane] = block_scales[(k + lane * VECTORS) / BLOCK];
      UNROLL for (int vector = 0; vector < VECTORS; vector++) {
        Floats codes = inputs.scales == 0 ? Floats{} : load(token + k + vector * LANES) / inputs.scales;
        Words doubled = Words(2 * codes + 0x1.8p23f) - 0x4B400000;
        (vector % 2 ? inputs.odd : inputs.even) |= (doubled & 0xFF) << vector / 2 * 8;
        inputs.start -= OFFSET * doubled;
      }
      inputs.scales *= 0.25f;
      store(words + k / PER_WORD, inputs);
    }
    return 0;
  }

  static INLINE Words look_up(Words codes) {
    const __m128i table = _mm_add_epi8(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), _mm_set1_epi8(OFFSET));
    return Words(X86(shuffle_epi8)(repeated(table), Register(codes & 0x0F0F0F0F)));
  }

  template <int TOKENS> static INLINE void add_chunk(Chunk chunk, const uint32_t* x, int64_t stride, Words (&totals)[TOKENS]) {
    Words codes = load<Words>(chunk.codes), even = look_up(codes), odd = look_up(codes >> 4);
    Floats scales = chunk.scales(0);
    UNROLL for (int t = 0; t < TOKENS; t++) {
      const Inputs& inputs = *reinterpret_cast<const Inputs*>(x + t * stride);
#ifdef HAS_VNNI
      Words sums = add_byte_products(add_byte_products(inputs.start, even, inputs.even), odd, inputs.odd);
#else
      Register pairs = X86(add_epi16)(X86(maddubs_epi16)(Register(even), Register(inputs.even)), X86(maddubs_epi16)(Register(odd), Register(inputs.odd)));
      Words sums = inputs.start + Words(X86(madd_epi16)(pairs, X86(set1_epi16)(1)));
#endif
      totals[t] = Words(multiply_add(to_floats(Ints(sums)) * inputs.scales, scales, Floats(totals[t])));
    }
  }
  static INLINE float total(Words sums, uint32_t) { return sum_of(Floats(sums)); }
};
#endif
