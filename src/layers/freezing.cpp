#include "layers/freezing.h"

#include <fnmatch.h>

#include <algorithm>

namespace inphase {
namespace {

bool matches(const std::string& pattern, const Section& section) {
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + section.name + ".").c_str(), 0) == 0;
}

bool any_matches(const std::vector<std::string>& patterns, const Section& section) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& each) { return matches(each, section); });
}

void require_matches(const char* option, const std::vector<std::string>& patterns,
                     const Parameters& parameters) {
  for (const std::string& pattern : patterns) {
    const auto is_matched = [&](const Parameter& parameter) {
      return std::ranges::any_of(parameter.spec().sections,
                                 [&](const Section& section) { return matches(pattern, section); });
    };
    require(std::ranges::any_of(parameters, is_matched), option, " has '", pattern,
            "', which names no tensor of this model; names are such as embed_tokens, mlp or "
            "layers.[0-3]");
  }
}

}  // namespace

void Freezing::apply(Parameters& parameters) const {
  const auto is_frozen = [&](const Section& section) {
    return any_matches(frozen, section) ||
           (!only_trained.empty() && !any_matches(only_trained, section));
  };
  for (Parameter& parameter : parameters) {
    const std::vector<Section>& sections = parameter.spec().sections;
    const auto first = std::ranges::find_if(sections, is_frozen);
    const ParameterSpec& spec = parameter.spec();
    if (first == sections.end() || spec.of_adapter || spec.scores || spec.frozen) {
      continue;
    }
    if (const auto other = std::ranges::find_if_not(sections, is_frozen); other != sections.end()) {
      refuse(first->name, " cannot be frozen while ", other->name,
             " is trained, since they are fused into one matrix; name both or neither");
    }
    parameter.freeze();
  }
}

void Freezing::check(const Parameters& parameters) const {
  if (!is_on()) {
    return;
  }
  require_matches("--train-only", only_trained, parameters);
  require_matches("--freeze", frozen, parameters);
  require(!std::ranges::all_of(parameters, &Parameter::is_frozen),
          "--train-only and --freeze leave nothing to train");
}

}  // namespace inphase
