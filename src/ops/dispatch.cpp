#include "ops/dispatch.h"

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <set>

#include "core/error.h"

namespace inphase::ops {

void say_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(message).second) {
    std::cerr << "inphase: " << message << "\n";
  }
}

bool use_kernel(const char* op, const Tensor& input, bool shape_fits, const char* requirement) {
  if (!input.is_cuda()) {
    return false;
  }
  const bool dtype_fits = input.scalar_type() == at::kBFloat16;
  if (dtype_fits && shape_fits) {
    return true;
  }
  const std::string message = dtype_fits ? c10::str("the ", op, " kernel needs ", requirement)
                                         : std::string("the CUDA kernels need bfloat16");
  require(std::getenv("INPHASE_FORBID_FALLBACK") == nullptr, message,
          ", and INPHASE_FORBID_FALLBACK is set");
  say_once(message + "; using the slower ATen reference");
  return false;
}

}  // namespace inphase::ops
