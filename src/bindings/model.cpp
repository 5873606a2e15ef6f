#include "bindings/bindings.h"
#include "bindings/conversation.h"
#include "bindings/sampler_stats.h"
#include "core/device.h"
#include "core/error.h"
#include "rl/conversation.h"
#include "rl/preference_batch.h"
#include "rl/replicas.h"
#include "rl/supervised_update.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

struct ModelInfo {
  std::string model_type;
  int64_t vocab_size;
  int64_t max_positions;
  Tokens eos_ids;
  int64_t parameter_count;
  int64_t experts;
  bool has_indexers;
  double balance_loss_coef;
  bool has_dropout;
  bool is_reward_model;
  bool has_vision_tower;
};

ModelInfo inspect_model(const std::string& path, bool random_weights) {
  const ModelFolder folder(path, random_weights ? std::optional<uint64_t>(0) : std::nullopt);
  const ModelConfig& config = folder.config();
  const auto model = folder.declare();
  return {config.model_type,
          config.vocab_size,
          config.max_positions,
          config.eos_ids,
          model->parameters().element_count(),
          model->routing().experts,
          model->has_indexers(),
          model->routing().configured_balance_coef,
          config.text.differs("attention_dropout", 0),
          config.has_score_head,
          folder.has_vision_tower()};
}

std::unique_ptr<Policy> load(const std::string& folder, const std::string& device,
                             const std::string& dtype, std::optional<uint64_t> random_seed,
                             bool exact, const std::string& adapter, const Tuning& tuning,
                             const Mesh& mesh, bool many_adapters) {
  const LoadOptions options = {.device = parse_device(device),
                               .dtype = parse_dtype(dtype),
                               .trainable = false,
                               .numerics = numerics_of(exact),
                               .lora = {.by_row = many_adapters},
                               .adapter = adapter,
                               .mesh = mesh,
                               .tuning = tuning};
  return std::make_unique<Policy>(ModelFolder(folder, random_seed), options);
}

std::vector<std::vector<float>> logprobs(const Policy& policy, const std::vector<Tokens>& sequences,
                                         float temperature, float top_p, int64_t top_k,
                                         int64_t microbatch_tokens,
                                         const std::vector<Images>& images) {
  std::vector<Example> examples;
  examples.reserve(sequences.size());
  for (const Tokens& tokens : sequences) {
    examples.push_back(
        {.tokens = tokens, .images = images.empty() ? Images() : images.at(examples.size())});
  }
  const Model& model = *policy.model;
  const Tensor all =
      score(model, pack(model, examples, microbatch_tokens), {temperature, top_p, top_k})
          .logprobs.cpu();
  std::vector<std::vector<float>> result;
  const float* next = all.const_data_ptr<float>();
  for (const Example& example : examples) {
    next += result.emplace_back(next, next + example.target_count()).size();
  }
  return result;
}

double loss(const Policy& policy, const std::vector<Row>& rows, int64_t microbatch_tokens) {
  const Model& model = *policy.model;
  const Tensor all = score(model, pack(model, as_examples(rows), microbatch_tokens), {}).logprobs;
  return -(all.cpu() * target_factors(rows)).mean(at::kDouble).item<double>();
}

/// A reward model's score of each row. What all of them begin with is computed once.
Tensor scores(const Policy& policy, const std::vector<Row>& rows, int64_t microbatch_tokens) {
  const Model& model = *policy.model;
  require(model.config().has_score_head, "this is a language model, and not a reward model");
  std::vector<Example> examples;
  int64_t shared = std::numeric_limits<int64_t>::max();
  for (const Row& row : rows) {
    require(!row.tokens.empty(), "a row has no tokens");
    const int64_t common =
        std::ranges::mismatch(row.tokens, rows.front().tokens).in1 - row.tokens.begin();
    shared = std::min({shared, common, std::ssize(row.tokens) - 1});
    examples.push_back(scored_at_end(row));
  }
  for (Example& example : examples) {
    example.shared_tokens = shared;
  }
  return score(model, pack(model, examples, microbatch_tokens), {}).logprobs.cpu();
}

std::vector<Reply> generate(Policy& policy, const std::vector<Row>& prompts,
                            SamplingOptions options, py::handle should_stop, int64_t first_prompt) {
  options.first_prompt = first_prompt;
  return sample_for(Audience::kFirstRank, policy, as_prompts(prompts), options,
                    {stop_check(should_stop)});
}

double converse_with(Policy& policy, py::handle partner, const SamplingOptions& options,
                     py::handle should_stop) {
  return converse(policy, options, conversation_with(partner), stop_check(should_stop));
}

void export_policy(Policy& policy, const std::string& folder, const std::string& dtype) {
  export_model(merge_target(policy.folder, policy.model->lora()),
               weights_of(*policy.model, policy.folder), folder,
               {.dtype = dtype,
                .has_mtp_head = policy.model->mtp_head() != nullptr,
                .has_vision_tower = policy.model->has_vision() && policy.folder.weights().empty()});
}

Speculation::Method method_of(const std::string& name) {
  using Method = Speculation::Method;
  const std::map<std::string, Method> methods = {{"auto", Method::kLookup},
                                                 {"none", Method::kNone},
                                                 {"ngram", Method::kLookup},
                                                 {"mtp", Method::kMtp}};
  require(methods.contains(name), "unknown kind of speculation '", name, "'");
  return methods.at(name);
}

void bind_requests(py::module_& module) {
  py::class_<Image>(module, "Image")
      .def(py::init<Tensor, int64_t, int64_t, int64_t>(), "pixels"_a, "first_token"_a, "rows"_a,
           "columns"_a)
      .def_readonly("pixels", &Image::pixels)
      .def_readonly("first_token", &Image::first_token);

  py::class_<Row>(module, "Row")
      .def(py::init<Tokens, std::vector<uint8_t>, int64_t, std::vector<float>, Images,
                    std::string>(),
           "tokens"_a, "loss_mask"_a = std::vector<uint8_t>(), "max_new_tokens"_a = 0,
           "weights"_a = std::vector<float>(), "images"_a = Images(), "grammar"_a = "")
      .def_readonly("images", &Row::images)
      .def_readonly("grammar", &Row::grammar)
      .def_readonly("weights", &Row::weights)
      .def_readonly("tokens", &Row::tokens)
      .def_readonly("loss_mask", &Row::loss_mask)
      .def_readonly("max_new_tokens", &Row::max_new_tokens);

  py::class_<Reply>(module, "Reply")
      .def(py::init([](Tokens tokens, std::vector<float> logprobs, bool truncated, int64_t drafted,
                       int64_t accepted) {
             return Reply{
                 std::move(tokens), std::move(logprobs), truncated, {}, /*ended=*/true, drafted,
                 accepted};
           }),
           "tokens"_a, "logprobs"_a, "truncated"_a, "drafted"_a = 0, "accepted"_a = 0)
      .def_readonly("drafted", &Reply::drafted)
      .def_readonly("accepted", &Reply::accepted)
      .def_readonly("ended", &Reply::ended)
      .def_readonly("failure", &Reply::failure)
      .def_readonly("tokens", &Reply::tokens)
      .def_readonly("logprobs", &Reply::logprobs)
      .def_readonly("truncated", &Reply::truncated)
      .def_readonly("routes", &Reply::routes);

  const SamplingOptions defaults;
  module.attr("MAX_SEQUENCES") = defaults.max_sequences;
  module.attr("DRAFT_TOKENS") = defaults.speculation.draft_tokens;
  py::class_<SamplingOptions>(module, "SamplingOptions")
      .def(py::init([](int64_t max_new_tokens, int64_t group_size, float temperature, float top_p,
                       int64_t top_k, Tokens stop_tokens, uint64_t seed, int64_t max_sequences,
                       int64_t prefill_tokens, int64_t cache_bytes, bool graphs, bool keep_routes,
                       const std::string& speculate, int64_t draft_tokens, int64_t draft_batch) {
             return SamplingOptions{max_new_tokens,
                                    group_size,
                                    {temperature, top_p, top_k},
                                    std::move(stop_tokens),
                                    seed,
                                    /*first_prompt=*/0,
                                    max_sequences,
                                    prefill_tokens,
                                    cache_bytes,
                                    graphs,
                                    {method_of(speculate), draft_tokens, draft_batch,
                                     /*is_optional=*/speculate == "auto"},
                                    keep_routes};
           }),
           py::kw_only(), "max_new_tokens"_a = defaults.max_new_tokens,
           "group_size"_a = defaults.group_size,
           "temperature"_a = defaults.distribution.temperature,
           "top_p"_a = defaults.distribution.top_p, "top_k"_a = defaults.distribution.top_k,
           "stop_tokens"_a = Tokens(), "seed"_a = defaults.seed,
           "max_sequences"_a = defaults.max_sequences, "prefill_tokens"_a = defaults.prefill_tokens,
           "cache_bytes"_a = defaults.cache_bytes, "graphs"_a = defaults.graphs,
           "keep_routes"_a = false, "speculate"_a = "none",
           "draft_tokens"_a = defaults.speculation.draft_tokens,
           "draft_batch"_a = defaults.speculation.batch)
      .def(
          "stop_at_texts",
          [](SamplingOptions& self, const std::vector<py::bytes>& texts,
             const std::vector<py::bytes>& token_bytes) {
            self.stop_texts = std::make_shared<StopTexts>(
                StopTexts{{texts.begin(), texts.end()}, {token_bytes.begin(), token_bytes.end()}});
          },
          "texts"_a, "token_bytes"_a)
      .def(
          "read_grammars_with",
          [](SamplingOptions& self, std::shared_ptr<Grammars> grammars) {
            self.grammars = std::move(grammars);
          },
          "grammars"_a)
      .def(
          "steer",
          [](SamplingOptions& self, std::shared_ptr<Steering> steering) {
            self.steering = std::move(steering);
          },
          "steering"_a);

  constexpr int64_t kInt4GroupSize = 128;
  module.attr("INT4_GROUP_SIZE") = kInt4GroupSize;
  py::class_<Tuning>(module, "Tuning")
      .def(py::init([](const std::string& quantization, int64_t int4_group_size,
                       double balance_loss_coef, double indexer_loss_coef, bool has_mtp_head,
                       double mtp_loss_coef, bool trains_vision, bool widens) {
             Tuning tuning = {.widens = widens,
                              .balance_loss_coef = balance_loss_coef,
                              .indexer_loss_coef = indexer_loss_coef,
                              .has_mtp_head = has_mtp_head,
                              .mtp_loss_coef = mtp_loss_coef,
                              .vision = trains_vision ? Vision::kTrained : Vision::kNone};
             tuning.set_quantisation(quantization, int4_group_size);
             return tuning;
           }),
           py::kw_only(), "quantization"_a = "none", "int4_group_size"_a = kInt4GroupSize,
           "balance_loss_coef"_a = 0.0, "indexer_loss_coef"_a = 0.0, "has_mtp_head"_a = false,
           "mtp_loss_coef"_a = 0.0, "trains_vision"_a = false, "widens"_a = false);
}

}  // namespace

void bind_model(py::module_& module) {
  bind_requests(module);

  py::class_<ModelInfo>(module, "ModelInfo")
      .def_readonly("model_type", &ModelInfo::model_type)
      .def_readonly("vocab_size", &ModelInfo::vocab_size)
      .def_readonly("max_positions", &ModelInfo::max_positions)
      .def_readonly("eos_ids", &ModelInfo::eos_ids)
      .def_readonly("parameter_count", &ModelInfo::parameter_count)
      .def_readonly("experts", &ModelInfo::experts)
      .def_readonly("has_indexers", &ModelInfo::has_indexers)
      .def_readonly("balance_loss_coef", &ModelInfo::balance_loss_coef)
      .def_readonly("has_dropout", &ModelInfo::has_dropout)
      .def_readonly("is_reward_model", &ModelInfo::is_reward_model)
      .def_readonly("has_vision_tower", &ModelInfo::has_vision_tower);
  module.def("inspect_model", inspect_model, "folder"_a, "random_weights"_a = false, WithoutGil());

  module.attr("MICROBATCH_TOKENS") = kMicrobatchTokens;
  py::class_<Policy>(module, "Model")
      .def(py::init([](const std::string& folder, const std::string& device,
                       const std::string& dtype, std::optional<uint64_t> random_seed, bool exact,
                       const std::string& adapter, const Tuning& tuning, const Mesh& mesh,
                       bool many_adapters) {
             const py::gil_scoped_release no_gil;
             return load(folder, device, dtype, random_seed, exact, adapter, tuning, mesh,
                         many_adapters);
           }),
           "folder"_a, "device"_a, "dtype"_a, "random_seed"_a = py::none(), "exact"_a = false,
           "adapter"_a = "", "tuning"_a = Tuning(), "mesh"_a = Mesh(), "many_adapters"_a = false)
      .def("logprobs", logprobs, "sequences"_a, "temperature"_a = 1.0, "top_p"_a = 1.0,
           "top_k"_a = 0, "microbatch_tokens"_a = kMicrobatchTokens,
           "images"_a = std::vector<Images>(), WithoutGil())
      .def("loss", loss, "rows"_a, "microbatch_tokens"_a = kMicrobatchTokens, WithoutGil())
      .def("scores", scores, "rows"_a, "microbatch_tokens"_a = kMicrobatchTokens, WithoutGil())
      .def("generate", generate, "prompts"_a, "options"_a, "should_stop"_a = py::none(),
           "first_prompt"_a = 0, WithoutGil())
      .def("converse", converse_with, "partner"_a, "options"_a, "should_stop"_a, WithoutGil())
      .def("load_vision_tower", &Policy::load_vision_tower, WithoutGil())
      .def("encoded_images", [](const Policy& policy) { return policy.model->encoded_images(); })
      .def("sampler_stats", [](const Policy& policy) { return by_name(policy.sampler.stats()); })
      .def("export", export_policy, "folder"_a, "dtype"_a = "", WithoutGil());
}

}  // namespace inphase::bindings
