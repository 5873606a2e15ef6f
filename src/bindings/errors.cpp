#include <filesystem>

#include "bindings/bindings.h"
#include "checkpoint/checksums.h"
#include "parallel/mesh.h"
#include "train/divergence.h"

namespace inphase::bindings {
namespace {

constexpr const char* kHostIsFull =
    "the host ran out of memory; lower --microbatch-tokens, use --recompute all or --lora-rank, "
    "or set --cache-gib";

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
  } catch (const c10::OutOfMemoryError& error) {
    const std::string_view detail = error.what_without_backtrace();
    raise("OutOfMemory",
          c10::str("the GPU ran out of memory; lower --microbatch-tokens, use --recompute all or ",
                   "--optimizer-on-host, set --cache-gib, or keep --dtype and --moment-dtype at ",
                   "bfloat16. ", detail.substr(0, detail.find(" Including"))));
  } catch (const c10::Error& error) {
    // Torch has no exception class for running out of host memory.
    if (std::string_view(error.msg()).find("can't allocate memory") != std::string_view::npos) {
      raise("OutOfMemory", kHostIsFull);
    } else {
      py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
    }
  }
}

}  // namespace inphase::bindings
