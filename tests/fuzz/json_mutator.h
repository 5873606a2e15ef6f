#pragma once

#include <random>

#include "core/files.h"

namespace inphase {

/// Changes one place in a JSON value. Changing bytes would hardly ever leave it valid.
class JsonMutator {
 public:
  explicit JsonMutator(unsigned seed) : random_(seed) {}

  void mutate(Json& root) {
    Json& parent = container_in(root);
    if (parent.empty()) {
      return;
    }
    const auto place = std::next(parent.begin(), below(parent.size()));
    switch (below(8)) {
      case 0:
        parent.erase(place);
        break;
      case 1:
        *place = unusual_value();
        break;
      case 2:
        *place = value_in(root);
        break;
      case 3:
        add_copy(parent, place);
        break;
      default:
        *place = neighbour_of(*place, root);
    }
  }

 private:
  int64_t below(size_t count) { return static_cast<int64_t>(random_() % count); }

  Json& container_in(Json& json) {
    std::vector<Json*> inner;
    for (Json& part : json) {
      if (part.is_structured()) {
        inner.push_back(&part);
      }
    }
    const int64_t choice = below(json.size() + 1);
    return choice < std::ssize(inner) ? container_in(*inner[choice]) : json;
  }

  Json value_in(Json& root) {
    const Json& parent = container_in(root);
    return parent.empty() ? parent : *std::next(parent.begin(), below(parent.size()));
  }

  Json unusual_value() {
    static const Json values = Json::parse(R"([
      null, true, false, 0, 1, -1, 0.5, 1e-300, 1e300, 65536, 16777216, 2147483648,
      9223372036854775807, 18446744073709551615, "", "..", "F16", "F64", "I32", "I8", "F8_E4M3",
      "BOOL", [], [0], [[]], {}, [0, 4611686018427387904, 4611686018427387904]])");
    return values[below(values.size())];
  }

  Json neighbour_of(const Json& value, Json& root) {
    if (value.is_number_unsigned()) {
      const auto number = value.get<uint64_t>();
      const std::array<uint64_t, 6> near = {0, 1, number - 1, number + 1, number / 2, number * 2};
      return near.at(below(near.size()));
    }
    return value.is_boolean() ? Json(!value.get<bool>()) : value_in(root);
  }

  void add_copy(Json& parent, const Json::iterator& place) {
    Json copy = *place;
    if (parent.is_array()) {
      parent.push_back(std::move(copy));
      return;
    }
    static const std::array<const char*, 6> endings = {
        "@1,0", "@1000000000,1000000000", "_scale_inv", "_packed", "_scale", ".scale"};
    const std::string key = place.key() + endings.at(below(endings.size()));
    parent[key] = std::move(copy);
  }

  std::mt19937 random_;
};

}  // namespace inphase
