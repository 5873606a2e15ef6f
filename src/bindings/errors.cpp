#include <filesystem>

#include "bindings/bindings.h"
#include "checkpoint/checksums.h"
#include "core/memory_errors.h"
#include "parallel/mesh.h"
#include "train/divergence.h"

namespace inphase::bindings {
namespace {

constexpr const char* kHostIsFull =
    "the host ran out of memory; lower --microbatch-tokens, use --recompute all or --lora-rank, "
    "or set --cache-gib";
constexpr const char* kGpuIsFull =
    "the GPU ran out of memory; lower --microbatch-tokens, use --recompute all or "
    "--optimizer-on-host, set --cache-gib, or keep --dtype and --moment-dtype at bfloat16. ";

void raise(const char* type, const std::string& message) {
  // Messages quote users' files, which need not be UTF-8.
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
  py::set_error(py::module_::import("inphase._engine").attr(type), text);
}

}  // namespace

void translate_exception(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const DamagedCheckpoint& error) {
    raise("DamagedCheckpoint", error.what());
  } catch (const Diverged& error) {
    raise("Diverged", error.what());
  } catch (const SharedFailure& error) {
    raise("SharedFailure", error.what());
  } catch (const InputError& error) {
    raise("InputError", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    raise("InputError",
          c10::str("cannot use ", error.path1().string(), ": ", error.code().message()));
  } catch (const RanksLost& error) {
    raise("RanksLost", error.what());
  } catch (const Interrupted& error) {
    raise("Interrupted", error.what());
  } catch (const std::bad_alloc&) {
    raise("OutOfMemory", kHostIsFull);
  } catch (const c10::Error& error) {
    if (is_host_full(error)) {
      raise("OutOfMemory", kHostIsFull);
    } else if (const auto detail = gpu_shortage(error)) {
      raise("OutOfMemory", c10::str(kGpuIsFull, detail->substr(0, detail->find(" Including"))));
    } else {
      raise("EngineError", error.what_without_backtrace());
    }
  }
}

}  // namespace inphase::bindings
