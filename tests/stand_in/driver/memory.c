// Device memory is only addresses. Touching them from the host crashes, as it does with a GPU,
// and copying from them gives zeros.

#include "stand_in.h"

#include <sys/mman.h>

enum { MOST_ALLOCATIONS = 1 << 20, GAP = 4096 };

// Addresses are never reused, so a pointer into freed memory can be told from a good one.
static Allocation allocations[MOST_ALLOCATIONS];
static _Atomic int allocation_count;
static size_t used[DEVICE_COUNT];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const Allocation* allocation_at(const void* address) {
  for (int index = allocation_count - 1; index >= 0; index--) {
    const Allocation* allocation = &allocations[index];
    const char* end = allocation->start + allocation->size;
    if ((const char*)address >= allocation->start && (const char*)address < end) return allocation;
  }
  return NULL;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (capture_forbids_unsafe_calls())
    return refuse(cudaErrorStreamCaptureUnsupported, "an allocation during capture");
  pthread_mutex_lock(&lock);
  bool fits = used[current_device] + size <= total_memory() && allocation_count < MOST_ALLOCATIONS;
  if (fits) {
    *address = mmap(NULL, size + GAP, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    allocations[allocation_count] = (Allocation){*address, size, current_device, false};
    allocation_count++;
    used[current_device] += size;
  }
  pthread_mutex_unlock(&lock);
  return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* address) {
  if (capture_forbids_unsafe_calls())
    return refuse(cudaErrorStreamCaptureUnsupported, "freeing memory during capture");
  Allocation* allocation = (Allocation*)allocation_at(address);
  if (!allocation) return cudaSuccess;  // torch frees NULL to create its context.
  pthread_mutex_lock(&lock);
  allocation->freed = true;
  used[allocation->device] -= allocation->size;
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *total = total_memory();
  *available = *total - used[current_device];
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(target, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, enum cudaMemcpyKind kind) {
  if (capture_forbids_unsafe_calls())
    return refuse(cudaErrorStreamCaptureUnsupported, "a blocking copy during capture");
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}

// Pinned memory is ordinary memory.
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  return posix_memalign(address, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* address) {
  const Allocation* allocation = allocation_at(address);
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (allocation) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = allocation->device;
  }
  return cudaSuccess;
}

// Triton asks this of each pointer, to refuse tensors that are on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return refuse(CUDA_ERROR_NOT_SUPPORTED, "a pointer's attribute that it does not know");
  *(CUdeviceptr*)value = address;
  return allocation_at((void*)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
