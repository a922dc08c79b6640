// Reading a weight's row, a chunk of inputs at a time.
//
// In a chunk of four-bit codes, each lane takes eight neighbours, one for each vector. That needs
// no unpacking, and each lane has one block scale. Tokens are brought into the same order.
#pragma once

#include "arguments.h"
#include "elements.h"

constexpr int VECTORS = 8, CHUNK = VECTORS * LANES;
constexpr int BLOCK = BLOCK_SIZE ? BLOCK_SIZE : CHUNK;
constexpr int SCALE_BYTES = BLOCK_SCALE == FP32 ? 4 : BLOCK_SIZE ? 1 : 0;
// How many vectors of a chunk have the same block scales.
constexpr int GROUP = PACKING > 1 ? VECTORS : std::min(BLOCK / LANES, VECTORS);

struct Chunk {
  const uint8_t *codes, *block_scales;

  // Vectors `first` and `first + 1`, without their block scales.
  template <Element TYPE = CODE> INLINE Pair values(int first) const {
    if constexpr (PACKING == 1) return Type<TYPE>::decode(codes + first * LANES);
    else {
      Words words = load<Words>(codes);
      return {Type<TYPE>::look_up(words >> 4 * first), Type<TYPE>::look_up(words >> (4 * first + 4))};
    }
  }

  INLINE Floats scales(int vector) const {
    if constexpr (PACKING > 1) return spread_scales<BLOCK / VECTORS>(block_scales);
    const uint8_t* scale = block_scales + vector * LANES / BLOCK * SCALE_BYTES;
    return BLOCK_SCALE == FP32 ? all(load<float>(scale)) : from_e8m0(Words{} + *scale);
  }
};

// A copy of a row's end, which zeros fill up to a chunk.
struct LastChunk { uint8_t codes[CHUNK] = {}, block_scales[CHUNK] = {}; };

struct Row {
  const uint8_t *codes, *block_scales;

  Row() = default;
  // Past the weight's last row, that one is read again.
  Row(const Problem& p, const Call& c, int which, int64_t n) {
    n = std::min(n, p.Ns[which] - 1);
    int64_t block_row = p.block_rows == 1 ? n : n / p.block_rows;
    codes = c.layers[which].codes + n * (p.K / PACKING);
    block_scales = static_cast<const uint8_t*>(c.layers[which].block_scales);
    block_scales += block_row * ((p.K + BLOCK - 1) / BLOCK) * SCALE_BYTES;
  }

  INLINE Chunk at(uint64_t k) const { return {codes + k / PACKING, block_scales + k / BLOCK * SCALE_BYTES}; }

  Chunk end(int64_t k, int64_t K, LastChunk& copy) const {
    std::memcpy(copy.codes, at(k).codes, (K - k) / PACKING);
    if (BLOCK_SIZE) std::memcpy(copy.block_scales, at(k).block_scales, (K - k + BLOCK - 1) / BLOCK * SCALE_BYTES);
    return {copy.codes, copy.block_scales};
  }

  // Call `use(k, values)` for each 2 * LANES inputs, with their block scales applied.
  template <class Use> INLINE void decode(int64_t K, Use use) const {
    LastChunk last;
    for (int64_t k = 0; k < K; k += CHUNK) {
      Chunk chunk = k + CHUNK <= K ? at(k) : end(k, K, last);
      Floats scales = all(1.0f);
      UNROLL for (int vector = 0; vector < VECTORS; vector += 2) {
        if (BLOCK_SIZE && vector % GROUP == 0) scales = chunk.scales(vector);
        Pair values = chunk.values(vector);
        use(k + vector * LANES, BLOCK_SIZE ? Pair{values.first * scales, values.second * scales} : values);
      }
    }
  }
};

// Bring a token of whole chunks into the order in which `Chunk` gives a row.
inline void order_like_weights(float* token, int64_t count) {
  for (int64_t k = 0; k < count && PACKING > 1; k += CHUNK) {
    Floats vectors[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) vectors[i] = load(token + k + i * LANES);
    transpose(vectors);
    UNROLL for (int i = 0; i < VECTORS; i++) store(token + k + i * LANES, vectors[i]);
  }
}
