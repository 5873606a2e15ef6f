#include "checkpoint/export_plan.h"

#include "checkpoint/expert_names.h"
#include "checkpoint/int4_export.h"
#include "checkpoint/ngram_tables.h"
#include "core/error.h"
#include "models/family.h"

namespace inphase {
namespace {

at::ScalarType parse_stored_dtype(const std::string& name) {
  if (name == "float16") {
    return at::kHalf;
  }
  require(name == "float32" || name == "bfloat16", "cannot export as '", name,
          "'; use float32, bfloat16 or float16");
  return name == "float32" ? at::kFloat : at::kBFloat16;
}

/// Where and how some rows of a section are written.
struct Target {
  std::string file;
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType dtype;
  Range rows;
};

std::string file_of(const StoredWeight& weight) {
  return weight.values.file.filename().string();
}

class Planner {
 public:
  Planner(const ModelFolder& source, const WeightSource& weights, const ExportOptions& options)
      : source_(source), weights_(weights), options_(options) {}

  void add(const Section& section, const ParameterSpec& spec, bool in_float32) {
    const bool is_int4 = spec.quantisation.format == ops::Quantisation::Format::kInt4;
    const std::vector<Target> targets = source_.weights().empty() || source_.lacks(section)
                                            ? std::vector{fresh_target(section, spec)}
                                            : stored_targets(section);
    for (Target target : targets) {
      if (!options_.dtype.empty() && spec.id_limit == 0) {
        target.dtype = parse_stored_dtype(options_.dtype);
      }
      if (in_float32 || (options_.vectors_in_float32 && !spec.is_matrix() && spec.id_limit == 0)) {
        target.dtype = at::kFloat;
      }
      if (is_int4 && options_.int4) {
        add_int4(section, target, *options_.int4);
        continue;
      }
      std::vector<std::function<Tensor()>> slabs;
      for (const Box& slab : section.slabs_of(target.rows)) {
        slabs.emplace_back([read = reader(section, slab.rows), section, dtype = target.dtype] {
          const Tensor values = ops::round_weights(read(), dtype);
          return section.stored_transposed
                     ? values.unflatten(0, {-1, section.shape[0] / section.stacked})
                           .mT()
                           .contiguous()
                     : values;
        });
      }
      shards_[target.file].push_back({make_header(target.name, target.shape, target.dtype),
                                      slabs.front(),
                                      {slabs.begin() + 1, slabs.end()}});
    }
  }

  /// Adds the source's remaining tensors, which the model does not use, and returns the plan.
  Shards finish() {
    for (const auto& [name, weight] : source_.weights()) {
      const bool is_replaced = source_.config().has_score_head && weight.name == kHeadName;
      if (!used_.contains(&weight) && !is_replaced) {
        shards_[file_of(weight)].push_back(passed_through(weight));
      }
    }
    return std::move(shards_);
  }

 private:
  static PendingTensor passed_through(const StoredWeight& weight) {
    if (!weight.is_quantised()) {
      const TensorHeader& header = weight.values;
      return {header, [&weight] { return weight.values.read_bytes(); }};
    }
    return {make_header(weight.name, weight.shape, at::kBFloat16), [&weight] {
              return weight.read({0, weight.matrix_rows()}, weight.matrix_rows()).to(at::kBFloat16);
            }};
  }

  Target fresh_target(const Section& section, const ParameterSpec& spec) const {
    Target target = {kWeightsFile, section.name, section.shape, at::kLong, {0, section.shape[0]}};
    if (!shards_.empty()) {
      target.file = shards_.rbegin()->first;
    }
    if (spec.id_limit == 0) {
      const bool is_wide = spec.stays_float;
      target.dtype =
          is_wide ? at::kFloat
                  : parse_stored_dtype(options_.dtype.empty() ? source_.config().published_dtype
                                                              : options_.dtype);
    }
    if (spec.of_experts && section.stacked > 0) {
      target.shape = section.stacked_shape(section.stored_transposed);
    }
    return target;
  }

  bool is_of_vocabulary(const Section& section) const {
    return section.name == kHeadName || section.name == source_.prefix() + kEmbeddingName;
  }

  std::vector<Target> stored_targets(const Section& section) {
    std::vector<StoredPart> parts = source_.parts_of(section);
    const bool scores = source_.config().has_score_head;
    if (section.name == source_.prefix() + kEmbeddingName && source_.tied_copy() != nullptr &&
        !scores) {
      parts.push_back({source_.tied_copy(), parts.front().rows});
    }
    std::vector<Target> targets;
    for (const auto& [weight, rows] : parts) {
      used_.insert(weight);
      // A tied embedding may be stored as the LM head alone, which a reward model does not have.
      const bool is_renamed = (scores && weight->name == kHeadName) ||
                              (source_.was_untied() && is_of_vocabulary(section));
      const std::string& name = is_renamed ? section.name : weight->name;
      const auto shape = section.stored_transposed ? section.stacked_shape(true) : weight->shape;
      targets.push_back({file_of(*weight), name, shape, plain_dtype(*weight), rows});
    }
    return targets;
  }

  std::function<Tensor()> reader(const Section& section, Range rows) const {
    const Box box = {rows, Box::all_of(section.shape).columns};
    return [&weights = weights_, section, box] { return weights(section, box); };
  }

  /// The INT4 format only has linear layers, so stacked experts are written one by one.
  std::vector<std::string> int4_modules(const Section& section, const Target& target) const {
    if (target.name.ends_with(".weight")) {
      return {target.name.substr(0, target.name.rfind('.'))};
    }
    std::vector<std::string> modules = expert_modules(section);
    if (const auto spell = find_family(source_.config().model_type, "").spell_expert) {
      std::ranges::transform(modules, modules.begin(), spell);
    }
    return modules;
  }

  void add_int4(const Section& section, const Target& target, const Int4Training& training) {
    const std::vector<std::string> modules = int4_modules(section, target);
    Range rows = {target.rows.begin, target.rows.size / std::ssize(modules)};
    for (const std::string& module : modules) {
      const Box box = {rows, {0, section.shape[1]}};
      std::ranges::move(int4_tensors(module, box, reader(section, rows), training),
                        std::back_inserter(shards_[target.file]));
      rows.begin += rows.size;
    }
  }

  const ModelFolder& source_;
  const WeightSource& weights_;
  const ExportOptions& options_;
  std::set<const StoredWeight*> used_;
  Shards shards_;
};

}  // namespace

at::ScalarType plain_dtype(const StoredWeight& weight) {
  return weight.is_quantised() ? at::kBFloat16 : weight.values.scalar_type();
}

std::unique_ptr<Model> declare_exported(const ModelFolder& source, const ExportOptions& options) {
  Tuning tuning = options.int4 ? options.int4->tuning : Tuning();
  tuning.has_mtp_head = options.has_mtp_head;
  tuning.vision = options.has_vision_tower ? Vision::kFrozen : Vision::kNone;
  return source.declare({.tuning = tuning});
}

Shards plan_shards(const ModelFolder& source, const WeightSource& weights,
                   const ExportOptions& options, const std::set<std::string>& in_float32) {
  const auto model = declare_exported(source, options);
  Planner planner(source, weights, options);
  for (const SectionRef& ref : sections_of(model->parameters())) {
    planner.add(ref.section(), ref.parameter->spec(), in_float32.contains(ref.section().name));
  }
  Shards shards = planner.finish();
  for (const auto& table : model->ngram_tables()) {
    if (source.weights().empty()) {  // a stored one has passed through
      std::ranges::move(random_table(table->spec()), std::back_inserter(shards[kWeightsFile]));
    }
  }
  return shards;
}

}  // namespace inphase
