// For many tokens, arithmetic is the limit. A vector holds one word of LANES tokens, and meets one
// word of a weight's row in all its lanes. So rows are decoded as they lie, and only the tokens and
// the sums are transposed.
#pragma once

#include "epilogue.h"
#include "products.h"

namespace many_tokens {

// A tile of ROWS rows and up to WIDTH vectors of tokens fills the registers.
constexpr int ROWS = 6, WIDTH = LANES == 16 ? 4 : 2, TILE_TOKENS = WIDTH * LANES;
constexpr int STRIP = 48;  // rows that a thread decodes at a time
constexpr int BATCH = 512;  // tokens that are packed at a time
constexpr int DEPTH = 64;  // words of a tile's tokens that stay in L1 while the strip passes

// Walks through the next strip's codes while this one is multiplied, to bring them into L2.
struct Prefetcher {
  const uint8_t* next;
  int64_t step;
  INLINE void advance() { __builtin_prefetch(next += step, 0, 2); }
};

// Add `depth` words of `vectors` vectors of tokens, at most VECTOR_COUNT, times a strip's rows.
// `x` is [vectors, words, LANES], `strip` is [rows, row_stride], and `sums` is [rows, WIDTH].
template <class Product, int VECTOR_COUNT = WIDTH>
void multiply(int64_t vectors, const Words* x, int64_t words, const uint32_t* strip, int64_t row_stride, int64_t rows, int64_t depth, Words* sums, Prefetcher& shared) {
  if constexpr (VECTOR_COUNT > 1)
    if (vectors < VECTOR_COUNT) return multiply<Product, VECTOR_COUNT - 1>(vectors, x, words, strip, row_stride, rows, depth, sums, shared);
  Prefetcher prefetcher = shared;  // A copy can stay in registers.
  for (int64_t first = 0; first < rows; first += ROWS, strip += ROWS * row_stride, sums += ROWS * WIDTH) {
    Words totals[ROWS][VECTOR_COUNT];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTOR_COUNT; v++) totals[r][v] = sums[r * WIDTH + v];
    for (int64_t word = 0; word < depth; word++) {
      prefetcher.advance();
      Words inputs[VECTOR_COUNT];
      UNROLL for (int v = 0; v < VECTOR_COUNT; v++) inputs[v] = x[v * words + word];
      UNROLL for (int r = 0; r < ROWS; r++) {
        Words weight = Words{} + strip[r * row_stride + word];
        UNROLL for (int v = 0; v < VECTOR_COUNT; v++) totals[r][v] = Product::dot(totals[r][v], weight, inputs[v]);
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTOR_COUNT; v++) sums[r * WIDTH + v] = totals[r][v];
  }
  shared = prefetcher;
}

// Up to BATCH tokens, from token `first` on, which all threads share.
struct Batch {
  int64_t first, count, words;
  Words* x;  // [vectors, words]
  uint32_t* starts;
  float* scales;
};

// Pack the LANES tokens of one vector. `scratch` has room for that many rows of words.
template <class Product> void pack_tokens(const Problem& p, const Call& c, const Batch& batch, int64_t vector, float* token, uint32_t* scratch, int64_t stride) {
  for (int lane = 0; lane < LANES; lane++) {
    int64_t m = vector * LANES + lane;
    if (m < batch.count) batch.scales[m] = prepare_token(p, c, batch.first + m, token);
    else std::fill(token, token + padded(p.K), 0.0f);
    batch.starts[m] = Product::pack_token(token, nullptr, p.K, scratch + lane * stride);
  }
  for (int64_t word = 0; word < batch.words; word += LANES) {
    Words square[LANES];
    UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = load<Words>(scratch + lane * stride + word);
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) batch.x[vector * batch.words + word + i] = square[i];
  }
}

// Store the outputs of a strip of `rows` rows from channel n on, for the tile of tokens from m on.
template <class Product> void finish(const Problem& p, const Call& c, const Batch& batch, int output, int64_t n, int64_t rows, int64_t m, const Words* sums) {
  for (int64_t row = 0; row < rows; row += LANES) {
    Epilogue epilogue(p, c, output, n + row);
    for (int64_t vector = 0, first = m; vector < WIDTH && first < batch.count; vector++, first += LANES) {
      Floats squares[2][LANES];
      for (int half = 0; half <= p.gated; half++) {
        UNROLL for (int r = 0; r < LANES; r++) squares[half][r] = Product::as_floats(sums[(half * STRIP + row + r) * WIDTH + vector]);
        transpose(squares[half]);
      }
      for (int lane = 0; lane < LANES && first + lane < batch.count; lane++)
        epilogue.finish(batch.first + first + lane, batch.scales[first + lane], squares[0][lane], squares[p.gated][lane]);
    }
  }
}

// A strip's outputs are short pieces of many rows, which the processor would not foresee.
INLINE void prefetch_outputs(const Problem& p, const Call& c, int output, int64_t n, int64_t first_token, int64_t tokens) {
  for (int64_t m = first_token; m < first_token + tokens; m++)
    for (int64_t at = m * p.Ns[output] + n, end = at + STRIP; at < end; at += 16) {
      __builtin_prefetch(static_cast<const char*>(c.layers[output].output) + at * itemsize(p.dtype), 0, 2);
      if (c.residual) __builtin_prefetch(static_cast<const char*>(c.residual) + at * itemsize(p.residual_dtype), 0, 2);
    }
}

template <class Product> void multiply_strip(const Problem& p, const Call& c, const Batch& batch, int output, int64_t n, uint32_t* strip, int64_t stride) {
  const int64_t rows = std::min<int64_t>(STRIP, p.Ns[output] - n);
  for (int half = 0; half <= p.gated; half++)
    for (int64_t r = 0; r < round_up(rows, ROWS); r++) Product::pack_row(Row(p, c, output + half, n + r), p.K, strip + (half * STRIP + r) * stride);
  const int64_t tiles = (batch.count + TILE_TOKENS - 1) / TILE_TOKENS;
  const int64_t step = (ROWS * Product::PER_WORD / PACKING + tiles - 1) / tiles;  // bytes for each word
  Prefetcher prefetchers[2];
  for (int half = 0; half <= p.gated; half++) prefetchers[half] = {Row(p, c, output + half, n + STRIP).codes, step};
  Words sums[2 * STRIP * WIDTH];
  for (int64_t m = 0; m < batch.count; m += TILE_TOKENS) {
    const int64_t vectors = (batch.count - m + LANES - 1) / LANES;
    for (int i = 0; i < (1 + p.gated) * STRIP * WIDTH; i++) sums[i] = load<Words>(batch.starts + m + i % WIDTH * LANES);
    for (int64_t word = 0; word < batch.words; word += DEPTH) {
      const Words* x = batch.x + m / LANES * batch.words + word;
      const int64_t depth = std::min<int64_t>(DEPTH, batch.words - word);
      prefetch_outputs(p, c, output, n, batch.first + m + word * TILE_TOKENS / batch.words, depth * TILE_TOKENS / batch.words + 1);
      for (int half = 0; half <= p.gated; half++)
        multiply<Product>(vectors, x, batch.words, strip + half * STRIP * stride + word, stride, rows, depth, sums + half * STRIP * WIDTH, prefetchers[half]);
    }
    finish<Product>(p, c, batch, output, n, rows, m, sums);
  }
}

template <class Product> void linear(const Problem& p, const Call& c) {
  const int64_t words = padded(p.K) / Product::PER_WORD;
  const int64_t stride = words + 16;  // Rows a power of two apart would share their places in L1.
  Buffer<Words> x(round_up(std::min<int64_t>(c.M, BATCH), LANES) / LANES * words);
  uint32_t starts[BATCH] = {};
  float scales[BATCH];
#pragma omp parallel num_threads(c.threads) if (c.M * p.K * p.Ns[0] > 1 << 18)
  {
    Buffer<float> token(padded(p.K));
    Buffer<uint32_t> scratch((1 + p.gated) * STRIP * stride);
    for (int64_t first = 0; first < c.M; first += BATCH) {
      const Batch batch = {first, std::min<int64_t>(BATCH, c.M - first), words, x, starts, scales};
#pragma omp for schedule(static)
      for (int64_t vector = 0; vector < (batch.count + LANES - 1) / LANES; vector++) pack_tokens<Product>(p, c, batch, vector, token, scratch, stride);
      for (int output = 0; output < (p.gated ? 1 : p.weights); output++) {
#pragma omp for schedule(guided) nowait
        for (int64_t n = 0; n < p.Ns[output]; n += STRIP) multiply_strip<Product>(p, c, batch, output, n, scratch, stride);
      }
#pragma omp barrier
    }
  }
}

}  // namespace many_tokens
