#include "isoloss/conformance/objectives/objectives.h"

#include <algorithm>
#include <numeric>

namespace isoloss::conformance {

std::vector<Objective> all_objectives() {
  std::vector<Objective> names;
  for (const ObjectiveRecord& record : objective_records()) {
    if (record.has_reference) names.push_back(record.name);
  }
  return names;
}

bool is_objective(const std::string& name) {
  return std::ranges::count(objective_records(), name, &ObjectiveRecord::name) > 0;
}

const ObjectiveRecord& record_of(const Objective& objective) {
  const std::vector<ObjectiveRecord>& records = objective_records();
  return records.at(std::ranges::find(records, objective, &ObjectiveRecord::name) - records.begin());
}

int count_of(const Case& c, size_t term, const MicroBatch& micro_batch) {
  const Term& counted = terms_of(c.objective).at(term);
  return std::transform_reduce(micro_batch.begin(), micro_batch.end(), 0, std::plus(), counted.count);
}

PerMicroBatch right_shares(const Case& c, const Step& step) {
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  PerMicroBatch shares;
  for (const Term& term : terms_of(c.objective)) {
    std::vector<double> counts;
    for (const MicroBatch* batch : batches) counts.push_back(count_of(c, shares.size(), *batch));
    const double total = std::reduce(counts.begin(), counts.end());
    std::vector<double>& row = shares.emplace_back();
    for (const double count : counts) {
      const double divisor = c.reduction == Reduction::kTokenMean ? total : count * static_cast<double>(counts.size());
      row.push_back(divisor == 0 ? 0 : term.weight / divisor);
    }
  }
  return shares;
}

double weighted_sum(const PerMicroBatch& shares, const PerMicroBatch& sums) {
  double total = 0;
  for (size_t term = 0; term < shares.size(); ++term) {
    total = std::inner_product(shares[term].begin(), shares[term].end(), sums[term].begin(), total);
  }
  return total;
}

Inputs inputs_of(const Case& c, const Sample& sample) {
  const auto copy = [](const std::vector<int>& values) { return std::vector<double>(values.begin(), values.end()); };
  Inputs inputs{{"input_ids", copy(sample.input_ids)},
                {"labels", copy(sample.labels)},
                {"attention_mask", copy(sample.attention_mask)}};
  record_of(c.objective).add_inputs(c, sample, inputs);
  return inputs;
}

InputKind kind_of_input(const std::string& name) {
  if (name.ends_with("_mask")) return InputKind::kMask;
  return name.ends_with("_ids") || name == "labels" ? InputKind::kIds : InputKind::kReal;
}

}  // namespace isoloss::conformance
