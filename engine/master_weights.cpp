#include "isoloss/engine/master_weights.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "isoloss/kernels/torch/multi_tensor.h"
#include "isoloss/kernels/torch/overlap.h"

namespace isoloss::engine {
namespace {

// Puts `to[i]` in the place of `from[i]`, and hands its state on.
void replace(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& from,
             const std::vector<at::Tensor>& to) {
  std::unordered_map<void*, at::Tensor> replacements;
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i].is_same(to[i])) continue;
    void* key = from[i].unsafeGetTensorImpl();
    replacements[key] = to[i];
    const auto entry = optimizer.state().find(key);
    if (entry == optimizer.state().end()) continue;
    auto state = std::move(entry->second);
    optimizer.state().erase(key);
    optimizer.state()[to[i].unsafeGetTensorImpl()] = std::move(state);
  }
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& parameter : group.params()) {
      const auto replacement = replacements.find(parameter.unsafeGetTensorImpl());
      if (replacement != replacements.end()) parameter = replacement->second;
    }
  }
}

std::vector<at::Tensor*> tensors_in(torch::optim::OptimizerParamState* state) {
  using namespace torch::optim;
  if (auto* s = dynamic_cast<AdamParamState*>(state)) return {&s->exp_avg(), &s->exp_avg_sq(), &s->max_exp_avg_sq()};
  if (auto* s = dynamic_cast<AdamWParamState*>(state)) return {&s->exp_avg(), &s->exp_avg_sq(), &s->max_exp_avg_sq()};
  if (auto* s = dynamic_cast<RMSpropParamState*>(state)) {
    return {&s->square_avg(), &s->momentum_buffer(), &s->grad_avg()};
  }
  if (auto* s = dynamic_cast<SGDParamState*>(state)) return {&s->momentum_buffer()};
  if (auto* s = dynamic_cast<AdagradParamState*>(state)) return {&s->sum()};
  return {};
}

// State that was made before the master has the parameter's dtype, and would round every later step's moments to it.
void widen_state(torch::optim::Optimizer& optimizer, const at::Tensor& master) {
  const auto entry = optimizer.state().find(master.unsafeGetTensorImpl());
  if (entry == optimizer.state().end()) return;
  for (at::Tensor* tensor : tensors_in(entry->second.get())) {
    if (tensor->defined()) *tensor = tensor->to(at::kFloat);
  }
  // Adagrad has state before its first step, with the initial value already rounded.
  auto* state = dynamic_cast<torch::optim::AdagradParamState*>(entry->second.get());
  const auto* options = dynamic_cast<const torch::optim::AdagradOptions*>(&optimizer.defaults());
  if (state && options && state->step() == 0) state->sum(at::full_like(master, options->initial_accumulator_value()));
}

// Autograd gives parameters one gradient's memory if views of them are added, and would then add the next micro-batch's
// gradient to it once for each.
void separate_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  const std::vector<bool> overlaps = ops::may_overlap_another(gradients);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (overlaps[i]) parameters[i].mutable_grad() = gradients[i].clone();
  }
}

}  // namespace

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  std::unordered_set<void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (seen.insert(parameter.unsafeGetTensorImpl()).second) parameters.push_back(parameter);
    }
  }
  return parameters;
}

MasterWeights::MasterWeights(torch::optim::Optimizer& optimizer)
    : optimizer_(optimizer), parameters_(parameters_of(optimizer)) {
  for (const at::Tensor& parameter : parameters_) {
    const bool narrow = parameter.scalar_type() == at::kBFloat16 || parameter.scalar_type() == at::kHalf;
    masters_.push_back(narrow ? parameter.detach().to(at::kFloat).requires_grad_() : parameter);
    versions_.emplace_back(parameter._version(), masters_.back()._version());
  }
  replace(optimizer_, parameters_, masters_);
  for (size_t i = 0; i < masters_.size(); ++i) {
    if (!masters_[i].is_same(parameters_[i])) widen_state(optimizer_, masters_[i]);
  }
}

MasterWeights::~MasterWeights() { replace(optimizer_, masters_, parameters_); }

void MasterWeights::clear_gradients() const {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  for (const at::Tensor& master : masters_) master.mutable_grad().reset();
}

void MasterWeights::collect_gradients() const {
  const c10::NoGradGuard no_grad;
  struct Pairs {
    std::vector<at::Tensor> sums, gradients;
  };
  Pairs first;
  Pairs later;
  for (size_t i = 0; i < masters_.size(); ++i) {
    if (masters_[i].is_same(parameters_[i]) || !parameters_[i].grad().defined()) continue;
    at::Tensor& sum = masters_[i].mutable_grad();
    Pairs& pairs = sum.defined() ? later : first;
    if (!sum.defined()) sum = at::empty_like(masters_[i]);
    pairs.sums.push_back(sum);
    pairs.gradients.push_back(std::exchange(parameters_[i].mutable_grad(), {}).to_dense());
  }
  ops::scale_accumulate(first.sums, first.gradients, 1, /*accumulate=*/false);
  ops::scale_accumulate(later.sums, later.gradients, 1, /*accumulate=*/true);
  separate_gradients(parameters_);
}

// Values are compared, since a write through data() moves no version counter.
void MasterWeights::adopt_changes() const {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < masters_.size(); ++i) {
    const at::Tensor& parameter = parameters_[i];
    at::Tensor master = masters_[i];
    const bool only_master_set = parameter._version() == versions_[i].first && master._version() != versions_[i].second;
    if (master.is_same(parameter) || only_master_set) continue;
    at::where_out(master, master.to(parameter.scalar_type()).eq(parameter), master, parameter);
    versions_[i] = {parameter._version(), master._version()};
  }
}

void MasterWeights::copy_to_parameters() const {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < masters_.size(); ++i) {
    if (!masters_[i].is_same(parameters_[i])) parameters_[i].copy_(masters_[i]);
    versions_[i] = {parameters_[i]._version(), masters_[i]._version()};
  }
}

}  // namespace isoloss::engine
