// All that depends on the type of the codes and of the block scales. `build.py` defines:
//   CODE and BLOCK_SCALE  the element types, such as E4M3; NONE if there are no block scales
//   BLOCK_SIZE            inputs that share a block scale
//   POWER_OF_TWO          block scales are rounded up to one
#pragma once

#include "vectors.h"

enum Element { NONE, E4M3, E2M1, INT8, E8M0, FP32 };

template <Element> struct Type { static constexpr float gain = 1.0f; };

// 2 * LANES bytes, each extended by its sign to 16 bits and then shifted and masked to be an fp16.
template <int SHIFT, uint16_t MASK> INLINE Pair bytes_as_fp16(const uint8_t* bytes) {
#if defined(HAS_AVX512)
  __m512i wide = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(bytes)), SHIFT) & _mm512_set1_epi16(MASK);
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(wide)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(wide, 1))};
#elif defined(HAS_AVX2)
  __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(bytes)), SHIFT) & _mm256_set1_epi16(MASK);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(wide)), _mm256_cvtph_ps(_mm256_extracti128_si256(wide, 1))};
#else
  Halves first, second;
  for (int i = 0; i < LANES; i++) first[i] = int8_t(bytes[i]), second[i] = int8_t(bytes[LANES + i]);
  return {from_fp16(first << SHIFT & MASK), from_fp16(second << SHIFT & MASK)};
#endif
}

// `decode` reads 2 * LANES codes, and gives their values divided by `gain`, where that is cheaper.
// `nearest` rounds values within the range.
template <> struct Type<E4M3> {
  static constexpr float largest = 448.0f, gain = 256.0f;
  static INLINE Floats nearest(Floats values) { return round_to(values, 3, 0x1p-6f); }
  // NaN codes read as 480: their row's scale is NaN.
  static INLINE Pair decode(const uint8_t* codes) { return bytes_as_fp16<7, 0xBF80>(codes); }
};

template <> struct Type<INT8> {
  static constexpr float largest = 127.0f, gain = 1.0f;
  static INLINE Floats nearest(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }
  static INLINE Floats widen(const uint8_t* codes) {
#if defined(HAS_AVX512)
    return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(codes))));
#elif defined(HAS_AVX2)
    return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(codes)))));
#else
    return to_floats(Ints{int8_t(codes[0]), int8_t(codes[1]), int8_t(codes[2]), int8_t(codes[3])});
#endif
  }
  static INLINE Pair decode(const uint8_t* codes) { return {widen(codes), widen(codes + LANES)}; }
};

template <> struct Type<E2M1> {
  static constexpr float largest = 6.0f, gain = 1.0f;
  static INLINE Floats nearest(Floats values) { return round_to(values, 1, 1.0f); }
  // The value of the code in the lowest four bits of each lane.
  static INLINE Floats look_up(Words codes) {
#if defined(HAS_AVX512)
    const Floats table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps(__m512i(codes), table);
#elif defined(HAS_AVX2)
    // The table has no room for signs. A shift brings the sign to its place, along with three
    // bits that the table's entry cancels.
    const Words table = Words(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}) ^ Words{0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return Floats(Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(codes))) ^ codes << 28);
#else
    Words size = codes & 7, normal = (size << 22) + (126 << 23);
    return Floats((size < 2 ? size * (126 << 23) : normal) | (codes & 8) << 28);
#endif
  }
};

template <Element TYPE> INLINE Floats round_and_saturate(Floats values) {  // It keeps NaN.
  constexpr float limit = Type<TYPE>::largest;
  values = limit < values ? all(limit) : values;
  return Type<TYPE>::nearest(-limit > values ? all(-limit) : values);
}

// A byte is an fp32 exponent. One mantissa bit makes 0 into 2**-127, and 255 into NaN.
INLINE Floats from_e8m0(Words bytes) { return Floats(bytes << 23 | (Words(Ints((bytes + 1) & 0xFE) == 0) & 1 << 22)); }

// One byte for each REPEAT lanes, decoded as a block scale and divided by its type's gain.
template <int REPEAT> INLINE Floats spread_scales(const uint8_t* scales) {
  uint64_t bytes = 0;
  std::memcpy(&bytes, scales, LANES / REPEAT);
#ifdef HAS_AVX2
  typedef char Order __attribute__((vector_size(16)));
  const Order order = Order{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} / char(REPEAT);
  __m128i spread = _mm_shuffle_epi8(_mm_cvtsi64_si128(bytes), __m128i(order));
#endif
#if defined(HAS_AVX512)
  Words words = Words(_mm512_cvtepu8_epi32(spread));
  Halves halves = Halves(_mm256_cvtepi8_epi16(spread));
#elif defined(HAS_AVX2)
  Words words = Words(_mm256_cvtepu8_epi32(spread));
  Halves halves = Halves(_mm_cvtepi8_epi16(spread));
#else
  Words words;
  Halves halves;
  for (int i = 0; i < LANES; i++) words[i] = scales[i / REPEAT], halves[i] = int8_t(words[i]);
#endif
  if (BLOCK_SCALE == E8M0) return from_e8m0(words);
  halves = halves << 7 & 0xBF80;
  return from_fp16(halves | ((halves + 0x80) & 0x4000));  // Only NaN's bits carry that far.
}

constexpr int PACKING = CODE == E2M1 ? 2 : 1;
constexpr float LARGEST = Type<CODE>::largest;
constexpr float GAIN = Type<CODE>::gain * Type<BLOCK_SCALE>::gain;  // Sums are multiplied by this.
