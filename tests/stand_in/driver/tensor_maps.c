// TMA's descriptors of matrices, with the rules that cuda.h gives for them.

#include "stand_in.h"

static unsigned element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: return 0;
  }
}

// Dimensions come with the innermost first, and that one has no stride. Strides are in bytes.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* tile, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (rank > 4 || !element_bytes(type))
    return refuse(CUDA_ERROR_NOT_SUPPORTED, "a kind of tensor map that it does not know");
  unsigned tile_row_bytes = tile[0] * element_bytes(type);
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && tile_row_bytes > 16u << swizzle)
    return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map whose tile is wider than its swizzle");

  // The real layout is not public. This one lets a test compare two maps.
  *map = (CUtensorMap){{(size_t)address, 0, type, swizzle}};
  bool aligned = (size_t)address % 16 == 0 && tile_row_bytes % 16 == 0;
  size_t extent = element_bytes(type);
  for (unsigned dimension = 0; dimension < rank; dimension++) {
    if (!sizes[dimension] || tile[dimension] > 256)
      return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map that is empty or has too large a tile");
    size_t stride = dimension ? strides[dimension - 1] : element_bytes(type);
    aligned = aligned && (!dimension || stride % 16 == 0);
    extent += (sizes[dimension] - 1) * stride;
    cuuint64_t fields[] = {sizes[dimension], stride, tile[dimension]};
    memcpy(&map->opaque[4 + 3 * dimension], fields, sizeof fields);
  }
  if (!aligned) return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map that is not aligned to 16 bytes");
  const Allocation* allocation = allocation_at(address);
  if (!allocation || (char*)address + extent > allocation->start + allocation->size)
    return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map that leaves its allocation");
  return CUDA_SUCCESS;
}
