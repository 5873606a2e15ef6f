#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/cpu/kernels/jobs.h"

namespace inphase::ops::cpu {

/// The best instruction set available, as ATen detects it. ATEN_CPU_CAPABILITY can lower it.
Isa instruction_set();

/// Runs `worker` on as many of ATen's threads as a job of `elements` elements justifies.
void run_workers(int64_t task_count, int64_t elements, c10::function_ref<void(Tasks&)> worker);

/// `elements` is roughly how many numbers the job reads or writes.
template <typename Job>
void launch(const Job& job, int64_t task_count, int64_t elements) {
  run_workers(task_count, elements, [&](Tasks& tasks) {
#if defined(__x86_64__)
    if (instruction_set() == Isa::kAvx512) {
      return job.template run<Isa::kAvx512>(tasks);
    }
    if (instruction_set() == Isa::kAvx2) {
      return job.template run<Isa::kAvx2>(tasks);
    }
#endif
    job.template run<Isa::kBaseline>(tasks);
  });
}

}  // namespace inphase::ops::cpu
