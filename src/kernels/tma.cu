#include <cudaTypedefs.h>

#include "kernels/byte_map.cuh"
#include "kernels/tma.cuh"

namespace inphase::kernels {
namespace {

/// Looked up at run time, so that the library loads on a machine without the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap make_map(CUtensorMapDataType type, const void* data,
                     std::initializer_list<MapDimension> dimensions) {
  static const auto encode = find_encoder();
  constexpr int kMostDimensions = 5;
  cuuint64_t sizes[kMostDimensions] = {};
  cuuint64_t strides[kMostDimensions] = {};
  cuuint32_t box[kMostDimensions] = {};
  const cuuint32_t steps[kMostDimensions] = {1, 1, 1, 1, 1};
  int count = 0;
  for (const MapDimension& dimension : dimensions) {
    sizes[count] = dimension.size;
    strides[count] = dimension.stride;
    box[count++] = dimension.box;
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, count, const_cast<void*>(data), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap make_panel_map(Input matrix, int64_t rows, int64_t columns, int block_rows) {
  constexpr int64_t kBytes = sizeof(Bf16);
  return make_map(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, matrix.data,
                  {{columns, kBytes, kTile}, {rows, matrix.stride * kBytes, block_rows}});
}

CUtensorMap make_byte_map(const void* data, std::initializer_list<MapDimension> dimensions) {
  return make_map(CU_TENSOR_MAP_DATA_TYPE_UINT8, data, dimensions);
}

}  // namespace inphase::kernels
