// Vectors as wide as the processor's, and the few operations that need its own instructions.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#if defined(__AVX2__) && defined(__F16C__) && defined(__FMA__) && !defined(PORTABLE)
#include <immintrin.h>
#define HAS_AVX2
#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512
#endif
#if defined(HAS_AVX512) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
#define HAS_VNNI
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(HAS_AVX512)
constexpr int LANES = 16;
typedef __m512i Register;
typedef __m256i HalfRegister;
#define X86(name) _mm512_##name
INLINE Register repeated(__m128i bytes) { return _mm512_broadcast_i32x4(bytes); }
#elif defined(HAS_AVX2)
constexpr int LANES = 8;
typedef __m256i Register;
typedef __m128i HalfRegister;
#define X86(name) _mm256_##name
INLINE Register repeated(__m128i bytes) { return _mm256_broadcastsi128_si256(bytes); }
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
struct Pair { Floats first, second; };

constexpr int64_t round_up(int64_t count, int64_t size) { return (count + size - 1) / size * size; }

template <class To, class From> INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Vector = Floats> INLINE Vector load(const void* from) {
  Vector values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class Vector> INLINE void store(void* to, Vector values) { std::memcpy(to, &values, sizeof values); }

INLINE Floats all(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef HAS_AVX2
  return X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

#ifdef HAS_VNNI
// To each lane, add the products of its four unsigned bytes in `a` with its signed ones in `b`.
INLINE Words add_byte_products(Words sums, Words a, Words b) {
#ifdef HAS_AVX512
  return Words(_mm512_dpbusd_epi32(Register(sums), Register(a), Register(b)));
#else
  return Words(_mm256_dpbusd_avx_epi32(Register(sums), Register(a), Register(b)));
#endif
}
#endif

// Lane i of the result is lane `Order::of(i)` of `a` followed by `b`.
template <class Order, class Vector, int... LANE>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::of(LANE)...);
#else
  return __builtin_shuffle(a, b, Ints{Order::of(LANE)...});
#endif
}

template <class Order, class Vector> INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int DISTANCE> struct Partners { static constexpr int of(int lane) { return lane ^ DISTANCE; } };
template <int ODD> struct EveryOther { static constexpr int of(int lane) { return 2 * lane + ODD; } };

template <int DISTANCE, class Vector> INLINE Vector partners(Vector values) {
  return shuffle<Partners<DISTANCE>>(values, values);
}

// All lanes, combined pairwise.
template <int DISTANCE = LANES / 2, class Vector, class Combine> INLINE auto reduce(Vector values, Combine combine) {
  values = combine(values, partners<DISTANCE>(values));
  if constexpr (DISTANCE > 1) return reduce<DISTANCE / 2>(values, combine);
  else return +values[0];
}

template <class Vector> INLINE auto sum_of(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return a + b; });
}

// Read COUNT vectors as LANES rows of COUNT values, and return the columns in their place.
template <int COUNT, class Vector> INLINE void transpose(Vector (&vectors)[COUNT]) {
  UNROLL for (int size = 1; size < COUNT; size *= 2) {
    Vector sorted[COUNT];
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      sorted[i] = shuffle<EveryOther<0>>(vectors[2 * i], vectors[2 * i + 1]);
      sorted[COUNT / 2 + i] = shuffle<EveryOther<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < COUNT; i++) vectors[i] = sorted[i];
  }
}

// To the nearest multiple of the step that a float with `mantissa` bits has there, ties to even.
INLINE Floats round_to(Floats values, int mantissa, float smallest_normal) {
  Floats size = magnitude(values);
  Floats binade = Floats(Words(size > smallest_normal ? size : all(smallest_normal)) & 0x7F800000);
  Floats big = binade * float(1 << (23 - mantissa));
  return Floats(Words((size + big) - big) | (Words(values) & 0x80000000));
}

// No conversion passes through a subnormal fp32 number: `torch.set_flush_denormal` makes those zero.
INLINE Floats from_fp16(Halves halves) {
#ifdef HAS_AVX2
  return X86(cvtph_ps)(HalfRegister(halves));
#else
  Words bits = __builtin_convertvector(halves, Words), exponent = bits & 0x7C00;
  Words normal = ((bits & 0x7FFF) << 13) + (112 << 23) + (Words(exponent == 0x7C00) & (112 << 23));
  Words subnormal = Words(to_floats(Ints(bits & 0x3FF)) * 0x1p-24f);
  return Floats((exponent == 0 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

INLINE Halves to_fp16(Floats values) {
#ifdef HAS_AVX2
  return Halves(X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
#else
  Floats size = round_to(magnitude(values), 10, 0x1p-14f);
  Words subnormal = Words(size * 0x1p24f + 0x1p23f) & 0x3FF;
  Words bits = size < 0x1p-14f ? subnormal : (Words(size) >> 13) - (112 << 10);
  bits = magnitude(values) < 65520.0f ? bits : 0x7C00 | (Words(values != values) & 0x200);
  return __builtin_convertvector(bits | (Words(values) >> 16 & 0x8000), Halves);
#endif
}

INLINE Floats from_bf16(Halves halves) {
#ifdef HAS_AVX2
  return Floats(Words(X86(cvtepu16_epi32)(HalfRegister(halves))) << 16);
#else
  return Floats(__builtin_convertvector(halves, Words) << 16);
#endif
}

INLINE Halves to_bf16(Floats values) {
  Words bits = Words(values), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values != values ? Words{} + 0x7FC0 : rounded, Halves);
}

// Memory that starts at a cache line, and is not cleared.
template <class Item> class Buffer {
 public:
  explicit Buffer(int64_t count) : items(static_cast<Item*>(std::aligned_alloc(64, round_up(count * sizeof(Item) + 1, 64)))) {
    if (!items) std::abort();  // No exception may leave a team of threads.
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(items); }
  operator Item*() const { return items; }

 private:
  Item* items;
};
