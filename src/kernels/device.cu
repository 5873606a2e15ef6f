#include <cstdlib>

#include "kernels/common.cuh"

namespace inphase::kernels {
namespace {

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

}  // namespace

int multiprocessor_count() {
  return attribute(cudaDevAttrMultiProcessorCount);
}

bool use_hopper_kernels() {
  return attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
         std::getenv("INPHASE_PORTABLE_KERNELS") == nullptr;
}

}  // namespace inphase::kernels
