#include "core/device.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/error.h"
#include "core/host_memory.h"
#include "core/transfer.h"

namespace inphase {
namespace {

constexpr size_t kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
constexpr size_t kMostBytesByKernel = size_t{1} << 20;

c10::DeviceAllocator& allocator(at::Device device) {
  return *c10::getDeviceAllocator(device.type());
}

}  // namespace

at::Device parse_device(const std::string& name) {
  if (name == "cpu") {
    return at::kCPU;
  }
  require(name == "cuda", "unknown device '", name, "'; use cpu or cuda");
  require(kCudaBuilt,
          "this build of inphase has no CUDA kernels, because no nvcc matching torch's ",
          "CUDA version was found when it was built; use the cpu device, or install again with ",
          "nvcc on PATH");
  require(at::hasCUDA(), "no usable CUDA GPU was found on this machine; use the cpu device");
  at::globalContext().lazyInitDevice(at::kCUDA);
  return c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
}

at::ScalarType parse_dtype(const std::string& name) {
  require(name == "float32" || name == "bfloat16", "unknown dtype '", name,
          "'; use float32 or bfloat16");
  return name == "float32" ? at::kFloat : at::kBFloat16;
}

Tensor upload(const Tensor& host, at::Device device) {
  if (device.is_cpu()) {
    return host;
  }
  if constexpr (kCudaBuilt) {
    // The copy engine would make a pass wait behind all the offloaded state that it has queued.
    if (host.numel() > 0 && host.nbytes() <= kMostBytesByKernel && !host.requires_grad()) {
      return cuda::upload_by_kernel(host, device);
    }
  }
  return host.pin_memory().to(host.options().device(device), /*non_blocking=*/true);
}

void synchronize(at::Device device) {
  if (device.is_cuda()) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    backend.synchronizeStream(backend.getStream(device));
  }
}

int64_t unreserved_bytes(at::Device device) {
  return static_cast<int64_t>(allocator(device).getMemoryInfo(device.index()).first);
}

int64_t available_bytes(at::Device device) {
  if (device.is_cpu()) {
    return available_host_bytes();
  }
  const auto stats = allocator(device).getDeviceStats(device.index());
  return unreserved_bytes(device) + stats.reserved_bytes[kAllPools].current -
         stats.allocated_bytes[kAllPools].current;
}

MemoryUse memory_use(at::Device device) {
  if (device.is_cpu()) {
    return {};
  }
  const auto bytes = allocator(device).getDeviceStats(device.index()).allocated_bytes[kAllPools];
  return {.current = bytes.current, .peak = bytes.peak};
}

void release_cached_memory(at::Device device) {
  if (device.is_cuda()) {
    allocator(device).emptyCache();
  }
}

ExpandableSegments::ExpandableSegments()
    : is_on_(c10::CachingAllocator::getAllocatorSettings().empty()) {
  if (is_on_) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  }
}

ExpandableSegments::~ExpandableSegments() {
  if (is_on_) {
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    c10::CachingAllocator::setAllocatorSettings("");
  }
}

}  // namespace inphase
