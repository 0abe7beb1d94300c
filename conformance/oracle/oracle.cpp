#include "isoloss/conformance/oracle/oracle.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "isoloss/conformance/trace/weights.h"
#include "isoloss/reference/step.h"

namespace isoloss::conformance {
namespace {

reference::Model to_reference(const Model& model) {
  return {.vocab_size = model.vocab_size,
          .hidden_size = model.hidden_size,
          .intermediate_size = model.intermediate_size,
          .layers = model.layers,
          .heads = model.heads,
          .tied = model.tied,
          .skip = model.skip,
          .table = model.table,
          .value_head = model.value_head,
          .rare_parameter = model.rare_parameter};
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

reference::Batch stack(const Case& c, std::vector<Sample> samples) {
  const int width = std::ranges::max(samples, {}, &Sample::length).length();
  std::map<std::string, std::vector<double>> columns;
  for (Sample& sample : samples) {
    sample.resize(width);
    for (const auto& [name, values] : inputs_of(c, sample))
      columns[name].insert(columns[name].end(), values.begin(), values.end());
  }
  reference::Batch batch;
  for (const auto& [name, values] : columns) {
    const at::ScalarType dtype =
        std::array{at::kLong, at::kBool, at::kDouble}.at(static_cast<size_t>(kind_of_input(name)));
    batch[name] = at::tensor(values, at::kDouble).view({std::ssize(samples), -1}).to(dtype);
  }
  return batch;
}

}  // namespace

// The tensors are too small for threads to pay, and the subject's ranks need the cores.
ReferenceOracle::ReferenceOracle() { at::set_num_threads(1); }

Weights ReferenceOracle::initial_weights(const Case& c) {
  return to_values(reference::initial_weights(to_reference(c.model), c.model.seed));
}

Evaluation ReferenceOracle::evaluate(const Case& c, const Weights& weights, const Step& step,
                                     const PerMicroBatch& shares, Arithmetic arithmetic) {
  const reference::Model model = to_reference(c.model);
  const at::ScalarType dtype = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(static_cast<size_t>(c.dtype));
  const auto tensors_of = [&](const Weights& values) {
    reference::Weights tensors;
    for (const auto& [name, shape] : reference::parameter_shapes(model)) {
      const at::Tensor rounded = at::tensor(values.at(name), at::kDouble).view(shape).to(at::kFloat).to(dtype);
      tensors[name] = arithmetic == Arithmetic::kExact ? rounded.to(at::kDouble) : rounded;
    }
    return tensors;
  };
  reference::LossChoice loss{c.objective, c.label_smoothing};
  if (c.updates_per_rollout > 1) loss.rollout_weights = tensors_of(initial_weights(c));

  std::vector<Sample> samples;
  std::vector<int64_t> owners;
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  for (int64_t batch = 0; batch < std::ssize(batches); ++batch) {
    samples.insert(samples.end(), batches[batch]->begin(), batches[batch]->end());
    owners.resize(samples.size(), batch);
  }
  std::vector<at::Tensor> rows;
  for (const std::vector<double>& term : shares) rows.push_back(at::tensor(term, at::kDouble));
  const at::Tensor batch_shares = at::stack(rows);
  const at::Tensor owner = at::tensor(owners);
  // The subject's factor keeps small fp16 gradients from underflowing.
  const double factor = c.scaler ? c.scaler->initial : 1;
  const reference::Step result = reference::unsplit_step(model, tensors_of(weights), stack(c, samples),
                                                         factor * batch_shares.index_select(1, owner), loss);

  Evaluation evaluation{.loss = result.loss / factor, .gradient = scaled(to_values(result.gradient), 1 / factor)};
  const at::Tensor sums = at::zeros_like(batch_shares).index_add(1, owner, result.sample_losses.to(at::kDouble));
  for (const at::Tensor& term : sums.unbind()) evaluation.loss_sums.push_back(to_values(term));
  return evaluation;
}

}  // namespace isoloss::conformance
