#include <gtest/gtest.h>

#include "core/memory_errors.h"
#include "parallel/rank_group.h"

namespace inphase {
namespace {

/// Every operation fails with one message, when it is waited for.
class FailingTransport : public Transport {
 public:
  explicit FailingTransport(const std::string& message)
      : fail_([message] { TORCH_CHECK_WITH(DistBackendError, false, message); }) {}

  Pending all_reduce(const Tensor&) override { return fail_; }
  Pending all_gather(const Tensor&, const Tensor&) override { return fail_; }
  Pending reduce_scatter(const Tensor&, const Tensor&) override { return fail_; }
  Pending all_to_all(const Tensor&, const Tensor&, const AllToAllSplits&) override { return fail_; }
  Pending send(const Tensor&, int64_t) override { return fail_; }
  Pending receive(const Tensor&, int64_t) override { return fail_; }

 private:
  Pending fail_;
};

/// What an all-reduce that fails with this message is taken to mean.
std::string diagnosis(const std::string& message) {
  const RankGroup group("tp", 0, 2, std::make_shared<FailingTransport>(message),
                        std::make_shared<Traffic>());
  try {
    group.all_reduce(at::zeros({4}));
  } catch (const RanksLost&) {
    return "lost";
  } catch (const c10::Error& error) {
    return is_host_full(error) ? "host" : std::string(gpu_shortage(error).value_or("own fault"));
  }
  return "no failure";
}

std::string cuda_error_in_nccl(const std::string& last_error) {
  return "NCCL error, unhandled cuda error, NCCL version 2.28.9\n"
         "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n" +
         last_error;
}

TEST(Failures, AnAllocationInACollectiveIsNotALostRank) {
  for (const char* last : {"Cuda failure 2 'out of memory'", "Failed to CUDA calloc 64 bytes"}) {
    EXPECT_EQ(diagnosis(cuda_error_in_nccl(last)), last);
  }
  EXPECT_EQ(diagnosis(cuda_error_in_nccl("Failed to CUDA host alloc 64 bytes")), "host");
  EXPECT_EQ(diagnosis("DefaultCPUAllocator: can't allocate memory"), "host");
}

TEST(Failures, NorIsAFaultOfTheOwnGpuOrSharedMemory) {
  EXPECT_EQ(diagnosis(cuda_error_in_nccl("")), "own fault");
  EXPECT_EQ(diagnosis("CUDA error: an illegal memory access was encountered"), "own fault");
  EXPECT_EQ(diagnosis("ncclSystemError\nError while creating shared memory segment"), "own fault");
}

TEST(Failures, AClosedConnectionIs) {
  EXPECT_EQ(diagnosis("Connection closed by peer"), "lost");
  EXPECT_EQ(diagnosis("ncclRemoteError: a remote process exited prematurely"), "lost");
}

}  // namespace
}  // namespace inphase
