// Is built for several architectures. On Hopper, only code for sm_90a may choose the Hopper
// kernels, since in any other they are empty.

#include "kernels/types.h"

int main() {
  constexpr int kSkipped = 77;
  int major = 0;
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess ||
      major != 9) {
    return kSkipped;
  }
  return inphase::kernels::use_hopper_kernels() == (HAS_HOPPER_CODE != 0) ? 0 : 1;
}
