#include "parallel/metrics.h"

#include <algorithm>

namespace inphase {
namespace {

/// This rank's numbers, with a zero for each name that only other ranks have.
Metrics with_all_names(const RankGroup& group, const Metrics& own) {
  Metrics all;
  for (;;) {
    Json unknown;
    for (const auto& [name, value] : own) {
      if (!all.contains(name)) {
        unknown.push_back(name);
      }
    }
    const int64_t teller = group.least(unknown.is_null() ? group.size() : group.rank());
    if (teller == group.size()) {
      return all;
    }
    const std::vector<Json> told = group.share(teller == group.rank() ? unknown : Json());
    for (const std::string& name : told[teller].get<std::vector<std::string>>()) {
      all[name] = own.contains(name) ? own.at(name) : 0;
    }
  }
}

}  // namespace

Metrics sum_over(const RankGroup& group, const Metrics& own) {
  Metrics all = with_all_names(group, own);
  std::vector<double> values;
  for (const auto& [name, value] : all) {
    values.push_back(value);
  }
  group.sum_on_host(at::from_blob(values.data(), {std::ssize(values)}, at::kDouble));
  for (auto next = values.begin(); auto& [name, value] : all) {
    value = *next++;
  }
  return all;
}

Metrics greatest_over(const RankGroup& group, const Metrics& own) {
  Metrics all = with_all_names(group, own);
  std::vector<double> table(group.size() * all.size());
  std::ranges::transform(all, table.begin() + group.rank() * std::ssize(all),
                         &Metrics::value_type::second);
  group.fill_in(table);
  for (auto next = table.begin(); next != table.end();) {
    for (auto& [name, value] : all) {
      value = std::max(value, *next++);
    }
  }
  return all;
}

}  // namespace inphase
