#include "train/plan.h"

#include "bindings/bindings.h"
#include "core/host_memory.h"
#include "kernels/chunk.h"
#include "rl/aux_models.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

/// `role` is "policy", "critic" or "teacher". The options' device must be the CPU.
std::vector<StagePlan> plan(const std::string& folder, const ParallelLayout& layout,
                            py::handle options, const std::string& role, bool on_gpu,
                            int64_t microbatch_rows, int64_t microbatches) {
  const TrainerOptions policy = TrainerOptions::read(as_options(options), folder, {});
  LoadOptions load = role == "critic"    ? critic_load_options(policy.load)
                     : role == "teacher" ? teacher_load_options(policy.load)
                                         : policy.load;
  load.assumes_files = role == "teacher" || !policy.random_seed;
  return plan_stages(ModelFolder(folder, /*random_seed=*/0), load, layout,
                     {policy.optimizer, on_gpu, microbatch_rows, microbatches});
}

/// The names of the whole model's tensors, with those of an MTP head on request.
std::vector<std::string> tensor_names(const std::string& folder, bool has_mtp_head) {
  const auto model = ModelFolder(folder, /*random_seed=*/0)
                         .declare({.tuning = Tuning::with_mtp_head(has_mtp_head)});
  std::vector<std::string> names;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    names.push_back(ref.section().name);
  }
  return names;
}

}  // namespace

void bind_plan(py::module_& module) {
  module.attr("PAGE_TOKENS") = kernels::kPageTokens;
  py::class_<StageMemory>(module, "StageMemory")
      .def_readonly("weights", &StageMemory::weights)
      .def_readonly("quantised", &StageMemory::quantised)
      .def_readonly("masters", &StageMemory::masters)
      .def_readonly("moments", &StageMemory::moments)
      .def_readonly("optimizer_on_host", &StageMemory::optimizer_on_host)
      .def_readonly("visiting", &StageMemory::visiting)
      .def_readonly("gradients_on_host", &StageMemory::gradients_on_host)
      .def_readonly("reference", &StageMemory::reference)
      .def_readonly("gradients", &StageMemory::gradients)
      .def_readonly("activations", &StageMemory::activations)
      .def_readonly("least_activations", &StageMemory::least_activations)
      .def_readonly("scoring", &StageMemory::scoring)
      .def_readonly("page", &StageMemory::page)
      .def_readonly("slot", &StageMemory::slot);
  py::class_<RowWork>(module, "RowWork")
      .def_readonly("products", &RowWork::products)
      .def_readonly("fp8_products", &RowWork::fp8_products)
      .def_readonly("trained_products", &RowWork::trained_products)
      .def_readonly("output_products", &RowWork::output_products)
      .def_readonly("head_products", &RowWork::head_products)
      .def_readonly("trains_head", &RowWork::trains_head)
      .def_readonly("key_products", &RowWork::key_products)
      .def_readonly("kept_bytes", &RowWork::kept_bytes)
      .def_readonly("dense_bytes", &RowWork::dense_bytes)
      .def_readonly("expert_bytes", &RowWork::expert_bytes)
      .def_readonly("unpacked_bytes", &RowWork::unpacked_bytes)
      .def_readonly("routed_share", &RowWork::routed_share)
      .def_readonly("blocks", &RowWork::blocks);
  py::class_<StagePlan>(module, "StagePlan")
      .def_readonly("memory", &StagePlan::memory)
      .def_readonly("work", &StagePlan::work)
      .def_readonly("sent_bytes", &StagePlan::sent_bytes)
      .def_readonly("most_sent_bytes", &StagePlan::most_sent_bytes)
      .def_readonly("scoring_sent_bytes", &StagePlan::scoring_sent_bytes);
  module.def("plan_stages", plan, "folder"_a, "layout"_a, "options"_a, "role"_a, "on_gpu"_a,
             "microbatch_rows"_a, "microbatches"_a);
  module.def(
      "available_host_bytes", [](const std::string& root) { return available_host_bytes(root); },
      "root"_a = "/");
  module.def("tensor_names", tensor_names, "folder"_a, "has_mtp_head"_a);
}

}  // namespace inphase::bindings
