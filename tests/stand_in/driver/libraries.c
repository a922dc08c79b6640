// The few answers that torch needs before it hands work to cuBLAS or to its own kernels.

#include "stand_in.h"

int cublasCreate_v2(void** handle) {
  *handle = new_handle();
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* results, int* found) {
  *found = 1;
  return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
}

// NVRTC, which builds some of torch's kernels, asks for the driver's private functions.
CUresult cuGetExportTable(const void** table, const CUuuid* name) { return CUDA_ERROR_NOT_FOUND; }
