#include "isoloss/engine/master_weights.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "isoloss/kernels/torch/multi_tensor.h"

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

// Of LibTorch's optimizers only Adagrad makes its state before the first step, and so in the parameter's dtype.
void remake_early_state(torch::optim::Optimizer& optimizer, const at::Tensor& master) {
  const auto entry = optimizer.state().find(master.unsafeGetTensorImpl());
  if (entry == optimizer.state().end()) return;
  auto* state = dynamic_cast<torch::optim::AdagradParamState*>(entry->second.get());
  const auto* options = dynamic_cast<const torch::optim::AdagradOptions*>(&optimizer.defaults());
  if (state && options && state->step() == 0) state->sum(at::full_like(master, options->initial_accumulator_value()));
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
  }
  replace(optimizer_, parameters_, masters_);
  for (size_t i = 0; i < masters_.size(); ++i) {
    if (!masters_[i].is_same(parameters_[i])) remake_early_state(optimizer_, masters_[i]);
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
}

void MasterWeights::copy_to_parameters() const {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < masters_.size(); ++i) {
    if (!masters_[i].is_same(parameters_[i])) parameters_[i].copy_(masters_[i]);
  }
}

}  // namespace isoloss::engine
