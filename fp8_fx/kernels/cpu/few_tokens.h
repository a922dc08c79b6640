// For few tokens, reading the weights is the limit. Each row is decoded in registers, and its
// vectors run along K.
#pragma once

#include "epilogue.h"
#include "products.h"

namespace few_tokens {

constexpr int ROWS = 4, STRIP = 16;
constexpr int PREFETCH_BYTES = 8192;  // at least so far ahead
constexpr int MOST_AT_ONCE = LANES == 16 ? 4 : 2;  // tokens, as registers allow

// The sums of `tokens` tokens, at most TOKENS, with ROWS rows. `sums` has STRIP for each token.
template <class Product, int TOKENS = MOST_AT_ONCE>
void multiply(int64_t tokens, const Row* rows, int64_t K, const uint32_t* x, const uint32_t* starts, float* sums) {
  if constexpr (TOKENS > 1) if (tokens < TOKENS) return multiply<Product, TOKENS - 1>(tokens, rows, K, x, starts, sums);
  const int64_t stride = padded(K) / Product::PER_WORD;
  const int64_t lead = std::max<int64_t>(ROWS * K, PREFETCH_BYTES * PACKING);  // in inputs
  Words totals[ROWS][TOKENS] = {};
  int64_t k = 0;
  for (; k + CHUNK <= K; k += CHUNK) {
    // Rows are short streams, which the processor is slow to notice. The next ones follow these.
    Chunk ahead = rows[0].at(lead + ROWS * k);
    UNROLL for (int line = 0; line < ROWS * CHUNK / PACKING; line += 64) __builtin_prefetch(ahead.codes + line);
    if (BLOCK_SIZE && BLOCK_SCALE != FP32) __builtin_prefetch(ahead.block_scales);
    UNROLL for (int r = 0; r < ROWS; r++) Product::add_chunk(rows[r].at(k), x + k / Product::PER_WORD, stride, totals[r]);
  }
  if (k < K) {
    LastChunk last;
    UNROLL for (int r = 0; r < ROWS; r++) Product::add_chunk(rows[r].end(k, K, last), x + k / Product::PER_WORD, stride, totals[r]);
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int t = 0; t < TOKENS; t++) sums[t * STRIP + r] = Product::total(totals[r][t], starts[t]);
}

template <class Product> void linear(const Problem& p, const Call& c) {
  const int64_t M = c.M, stride = padded(p.K) / Product::PER_WORD;
#pragma omp parallel num_threads(c.threads) if (p.K * p.Ns[0] > 1 << 15)
  {
    // Each thread prepares all tokens for itself, which is quicker than to wait for another.
    Buffer<uint32_t> x(M * stride), starts(M);
    Buffer<float> token(padded(p.K)), block_scales(padded(p.K) / 16), x_scales(M), sums(2 * M * STRIP);
    for (int64_t m = 0; m < M; m++) {
      x_scales[m] = prepare_token(p, c, m, token, p.quantizes && BLOCK_SIZE ? +block_scales : nullptr);
      starts[m] = Product::pack_token(token, block_scales, p.K, x + m * stride);
    }
    for (int output = 0; output < (p.gated ? 1 : p.weights); output++) {
      const int64_t N = p.Ns[output];
#pragma omp for schedule(guided) nowait
      for (int64_t n = 0; n < N; n += STRIP) {
        for (int half = 0; half <= p.gated; half++)
          for (int first = 0; first < STRIP; first += ROWS) {
            Row rows[ROWS];
            for (int r = 0; r < ROWS; r++) rows[r] = Row(p, c, output + half, n + first + r);
            for (int64_t m = 0; m < M; m += MOST_AT_ONCE)
              multiply<Product>(M - m, rows, p.K, x + m * stride, starts + m, sums + (half * M + m) * STRIP + first);
          }
        for (int first = 0; first < STRIP && n + first < N; first += LANES) {
          Epilogue epilogue(p, c, output, n + first);
          for (int64_t m = 0; m < M; m++) {
            const float* own = sums + m * STRIP + first;
            epilogue.finish(m, x_scales[m], load(own), load(own + p.gated * M * STRIP));
          }
        }
      }
    }
  }
}

}  // namespace few_tokens
