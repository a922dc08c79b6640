// The CPU's kernels. `build.py` builds this file for one format and one processor at a time.

#include "few_tokens.h"
#include "many_tokens.h"

// Up to this many tokens, vectors of them would be too empty. Integers need no decoding, so their
// loop for few tokens wins for longer.
constexpr int FEW_TOKENS = LANES * 3 / 4, FEW_INTEGER_TOKENS = LANES * 5 / 4;

extern "C" {

// A whole launch.
void linear(const Problem* problem, const Call* call) {
  const Problem& p = *problem;
  const Call& c = *call;
  const bool has_codes = p.quantizes || c.x_scales, has_few = c.M <= FEW_TOKENS;
#ifdef HAS_AVX2
  if constexpr (CODE == INT8)
    if (has_codes) return c.M <= FEW_INTEGER_TOKENS ? few_tokens::linear<Integers>(p, c) : many_tokens::linear<Integers>(p, c);
  if constexpr (CODE == E2M1)
    if (p.quantizes && c.M <= FEW_INTEGER_TOKENS) return few_tokens::linear<Nibbles>(p, c);
#endif
  if (has_few) return few_tokens::linear<Fp32>(p, c);
#ifdef HAS_BF16
  if constexpr (BLOCK_SCALE != FP32)
    if (has_codes || p.input_dtype == BFLOAT16) return many_tokens::linear<Bf16>(p, c);
#endif
  many_tokens::linear<Fp32>(p, c);
}

// The instructions that this build multiplies with.
const char* instructions() {
  return
#if defined(HAS_AVX512)
      "avx512"
#elif defined(HAS_AVX2)
      "avx2"
#else
      "portable"
#endif
#ifdef HAS_VNNI
      " vnni"
#endif
#ifdef HAS_BF16
      " bf16"
#endif
#if defined(__AMX_INT8__) && !defined(PORTABLE)
      " amx"
#endif
      ;
}

// Where PyTorch has the better product, it multiplies what the next two write, and the third
// finishes. `x` is [M, K], and `values` is [count, K], each with K rounded up by `padded_size`.
int64_t padded_size(int64_t K) { return padded(K); }

void prepare_tokens(const Problem* p, const Call* c, float* x, float* x_scales) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t m = 0; m < c->M; m++) x_scales[m] = prepare_token(*p, *c, m, x + m * padded(p->K));
}

void decode_rows(const Problem* p, const Call* c, int64_t which, int64_t first, int64_t count, uint32_t* values) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t n = 0; n < count; n++) Fp32::pack_row(Row(*p, *c, which, first + n), p->K, values + n * padded(p->K));
}

// `sums` and `up` are [M, count]. Unless the output ends there, `count` is a multiple of LANES.
void finish_rows(const Problem* p, const Call* c, int64_t which, int64_t first, int64_t count, const float* x_scales, float* sums, float* up) {
#pragma omp parallel for num_threads(c->threads)
  for (int64_t m = 0; m < c->M; m++)
    for (int64_t n = 0; n < count; n += LANES) {
      int64_t at = m * count + n;
      Epilogue(*p, *c, which, first + n).finish(m, x_scales[m], read(sums, FLOAT, at, count - n), read(up, FLOAT, at, count - n));
    }
}

}  // extern "C"
