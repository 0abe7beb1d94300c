#include "isoloss/subjects/batch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "isoloss/conformance/case/slices.h"
#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::subjects {

Batch collate(const conformance::Case& c, conformance::MicroBatch samples, at::Device device) {
  const int width = padded_length(c, samples);
  std::map<std::string, std::vector<float>> rows;
  for (conformance::Sample& sample : samples) {
    sample.resize(width);
    for (const auto& [name, values] : inputs_of(c, sample)) std::ranges::copy(values, std::back_inserter(rows[name]));
  }
  constexpr std::array kDtypes{at::kLong, at::kBool, at::kFloat};
  Batch batch;
  for (const auto& [name, values] : rows) {
    const at::ScalarType dtype = kDtypes.at(static_cast<size_t>(conformance::kind_of_input(name)));
    batch[name] = at::tensor(values).view({std::ssize(samples), -1}).to(device, dtype);
  }
  return batch;
}

}  // namespace isoloss::subjects
