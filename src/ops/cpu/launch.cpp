#include "ops/cpu/launch.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>

namespace inphase::ops::cpu {
namespace {

constexpr int64_t kElementsPerThread = 16384;

}  // namespace

bool Tasks::take(int64_t& task) {
  task = next_.fetch_add(1, std::memory_order_relaxed);
  return task < count_;
}

Isa instruction_set() {
  static const Isa isa = [] {
    const std::string name = at::get_cpu_capability();
    if (name == "AVX512") {
      return Isa::kAvx512;
    }
    return name == "AVX2" ? Isa::kAvx2 : Isa::kBaseline;
  }();
  return isa;
}

void run_workers(int64_t task_count, int64_t elements, c10::function_ref<void(Tasks&)> worker) {
  Tasks tasks(task_count);
  const int64_t workers = std::min(task_count, 1 + elements / kElementsPerThread);
  at::parallel_for(0, workers, 1, [&](int64_t /*begin*/, int64_t /*end*/) { worker(tasks); });
}

}  // namespace inphase::ops::cpu
