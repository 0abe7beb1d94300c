#include "isoloss/conformance/oracle.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "isoloss/reference/step.h"

namespace isoloss::conformance {
namespace {

reference::Model to_reference(const Model& model) {
  return {.vocab_size = model.vocab_size,
          .hidden_size = model.hidden_size,
          .intermediate_size = model.intermediate_size,
          .layers = model.layers,
          .heads = model.heads,
          .tied = model.tied};
}

std::vector<double> to_values(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

Weights to_values(const reference::Weights& tensors) {
  Weights weights;
  for (const auto& [name, tensor] : tensors) weights[name] = to_values(tensor);
  return weights;
}

reference::Batch stack(std::vector<Sample> samples) {
  const int width = std::ranges::max(samples, {}, &Sample::length).length();
  for (Sample& sample : samples) sample.resize(width);
  const auto column = [&](std::vector<int> Sample::* field) {
    std::vector<int64_t> values;
    for (const Sample& sample : samples) values.insert(values.end(), (sample.*field).begin(), (sample.*field).end());
    return at::tensor(values).view({-1, width});
  };
  return {column(&Sample::input_ids), column(&Sample::labels), column(&Sample::attention_mask).to(at::kBool)};
}

}  // namespace

// The tensors are too small for threads to pay, and the subject's ranks need the cores.
ReferenceOracle::ReferenceOracle() { at::set_num_threads(1); }

Weights ReferenceOracle::initial_weights(const Case& c) {
  return to_values(reference::initial_weights(to_reference(c.model), c.model.seed));
}

Evaluation ReferenceOracle::evaluate(const Case& c, const Weights& weights, const Step& step,
                                     const std::vector<double>& shares, Arithmetic arithmetic) {
  const reference::Model model = to_reference(c.model);
  const at::ScalarType dtype = arithmetic == Arithmetic::kExact ? at::kDouble : at::kFloat;
  reference::Weights tensors;
  for (const auto& [name, shape] : reference::parameter_shapes(model)) {
    tensors[name] = at::tensor(weights.at(name), at::kDouble).view(shape).to(dtype);
  }

  std::vector<Sample> samples;
  std::vector<size_t> owners;
  std::vector<double> sample_shares;
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    for (const Sample& sample : *batches[batch]) {
      samples.push_back(sample);
      owners.push_back(batch);
      sample_shares.push_back(shares[batch]);
    }
  }
  const reference::Step result =
      reference::unsplit_step(model, tensors, stack(samples), at::tensor(sample_shares, at::kDouble));

  Evaluation evaluation{result.loss, std::vector<double>(batches.size()), to_values(result.gradient)};
  const std::vector<double> sample_losses = to_values(result.sample_losses);
  for (size_t sample = 0; sample < samples.size(); ++sample) {
    evaluation.loss_sums[owners[sample]] += sample_losses[sample];
  }
  return evaluation;
}

}  // namespace isoloss::conformance
