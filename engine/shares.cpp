#include "isoloss/engine/shares.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/StringUtil.h>

#include <array>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <string>
#include <utility>

#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

std::vector<std::string> names_of(const Window& window) {
  std::vector<std::string> names;
  for (const Term& term : window.terms()) names.push_back(term.name);
  return names;
}

std::string describe_terms(const Window& window) {
  std::ostringstream text;
  for (const Term& term : window.terms()) {
    text << (text.view().empty() ? "" : " + ") << std::setprecision(15) << term.weight << " * "
         << std::array{"token", "batch", "weighted"}.at(static_cast<size_t>(term.reduction)) << " mean of '"
         << term.name << "'";
  }
  return text.str();
}

void check_divisor(const char* op, const Term& term, size_t index, const Loss& loss) {
  if (term.reduction == Reduction::kTokenMean) {
    TORCH_CHECK_VALUE(!loss.weight_sum, op, ": '", term.name,
                      "' is a weighted mean, but `begin_step` was told of a token mean; give it Window::weighted_mean");
    TORCH_CHECK_VALUE(loss.targets == term.counts[index], op, ": '", term.name, "' of micro-batch ", index,
                      " must have the ", term.counts[index], " targets that `begin_step` was told, but has ",
                      loss.targets);
  } else if (term.reduction == Reduction::kWeightedMean) {
    // The user may have added the weights up in fp32.
    TORCH_CHECK_VALUE(std::abs(loss.divisor() - term.divisor(index)) <= 1e-5 * term.divisor(index), op,
                      ": the weights of '", term.name, "' in micro-batch ", index, " must add up to the ",
                      term.divisor(index), " that `begin_step` was told, but add up to ", loss.divisor());
  }
}

std::vector<std::vector<int64_t>> counts_over(const GroupHandle& context, const Window& window, at::Device device) {
  std::vector<std::vector<int64_t>> sums;
  for (const Term& term : window.terms()) sums.push_back(term.counts);
  if (!context || context->getSize() == 1) return sums;
  TORCH_CHECK_VALUE(same_on_all_ranks(*context, std::to_string(window.length()), device),
                    "begin_step: the context ranks must have as many micro-batches, but they differ; rank ",
                    context->getRank(), " has ", window.length());
  for (size_t i = 0; i < sums.size(); ++i) {
    TORCH_CHECK_VALUE(window.terms()[i].reduction != Reduction::kBatchMean, "begin_step: '", window.terms()[i].name,
                      "' must not be a batch mean, which would average the means of uneven slices; give a weighted "
                      "mean, with each slice's part of its micro-batch's targets");
    if (sums[i].empty()) continue;
    const at::Tensor sum = all_reduce(*context, at::tensor(sums[i]).to(device)).cpu();
    sums[i].assign(sum.const_data_ptr<int64_t>(), sum.const_data_ptr<int64_t>() + sum.numel());
  }
  return sums;
}

}  // namespace

Shares::Shares(c10d::ProcessGroup& replicas, const GroupHandle& context, Window window, at::Device device)
    : window_(std::move(window)), device_(device), means_(names_of(window_), device) {
  const std::string terms = describe_terms(window_);
  TORCH_CHECK_VALUE(same_on_all_ranks(replicas, terms, device),
                    "begin_step: all ranks must give the same terms, with one reduction and one weight for each, but "
                    "they differ; rank ",
                    replicas.getRank(), " has ", terms);

  counts_of_slices_ = counts_over(context, window_, device);

  std::vector<double> counts;
  for (const Term& term : window_.terms()) {
    double& count = counts.emplace_back();
    for (size_t i = 0; i < length(); ++i) count += term.divisor(i);
  }
  const at::Tensor totals = all_reduce(replicas, at::tensor(counts).to(device)).cpu();
  for (size_t i = 0; i < counts.size(); ++i) {
    counts_per_rank_.push_back(totals.const_data_ptr<double>()[i] / replicas.getSize());
  }
}

Losses Shares::named(const char* op, const at::Tensor& mean) const {
  const Term& term = window_.terms().front();
  Loss loss{mean, next_count(op, term)};
  if (term.reduction == Reduction::kWeightedMean) loss.weight_sum = term.divisor(done_);
  return named(op, loss);
}

Losses Shares::named(const char* op, const Loss& loss) const {
  TORCH_CHECK_VALUE(window_.terms().size() == 1, op, ": losses must have names in a window of several terms (",
                    c10::Join(", ", names_of(window_)), "), but this one has none");
  return {{window_.terms().front().name, loss}};
}

at::Tensor Shares::next(const char* op, const Losses& losses) const {
  means_.check(op, losses);
  at::Tensor sum;
  for (size_t i = 0; i < window_.terms().size(); ++i) {
    const Term& term = window_.terms()[i];
    const int64_t count = next_count(op, term);
    const auto given = losses.find(term.name);
    if (given == losses.end()) {
      TORCH_CHECK_VALUE(count == 0, op, ": micro-batch ", done_, " must have a loss for '", term.name,
                        "', whose count is ", count, ", but has none");
      continue;
    }
    const at::Tensor& mean = given->second.mean;
    check_divisor(op, term, done_, given->second);
    // The mean of nothing may be NaN, which a factor of 0 would keep.
    if (count == 0 || term.weight == 0) continue;
    const double factor = term.weight * term.divisor(done_) / counts_per_rank_[i];
    const at::Tensor share = mean.to(c10::promoteTypes(mean.scalar_type(), at::kFloat)).mul(factor);
    sum = sum.defined() ? sum.add(share) : share;
  }
  return sum.defined() ? sum : at::zeros({}, at::device(device_).dtype(at::kFloat));
}

at::Tensor Shares::backward(const char* op, const Losses& losses, double scale) const {
  const at::Tensor share = next(op, losses);
  at::Tensor root = share;
  for (size_t i = 0; i < window_.terms().size(); ++i) {
    const Term& term = window_.terms()[i];
    if (counts_of_slices_[i][done_] == 0 || term.weight == 0) continue;
    const auto given = losses.find(term.name);
    TORCH_CHECK_VALUE(given != losses.end(), op, ": micro-batch ", done_, " must have a loss for '", term.name,
                      "', since another context rank has targets and needs this one's backward pass, but has none");
    TORCH_CHECK_VALUE(given->second.mean.requires_grad(), op, ": '", term.name,
                      "' must require a gradient, but is detached");
    if (term.counts[done_] == 0) root = root + given->second.mean * 0;
  }
  if (root.requires_grad()) root.backward(at::full_like(root, scale));
  return share.detach();
}

void Shares::advance(Losses losses) {
  // In a batch mean, a micro-batch counts once whatever its targets.
  for (const Term& term : window_.terms()) {
    const auto given = losses.find(term.name);
    if (given == losses.end()) continue;
    if (term.reduction == Reduction::kBatchMean) given->second.targets = term.counts[done_];
    given->second.weight_sum = term.divisor(done_);
  }
  means_.add(losses);
  ++done_;
}

StepLoss Shares::total(const char* op, c10d::ProcessGroup& replicas) const {
  TORCH_CHECK(done_ == length(), op, ": the window must be complete, but only ", done_, " of its ", length(),
              " micro-batches have been through `backward`");
  StepLoss total{.terms = means_.over_ranks(replicas)};
  for (const Term& term : window_.terms()) {
    const Mean& mean = total.terms.at(term.name);
    if (term.weight != 0) total.loss += term.weight * mean.value;
    total.count += mean.count;
  }
  return total;
}

int64_t Shares::next_count(const char* op, const Term& term) const {
  TORCH_CHECK(done_ < length(), op, ": all ", done_,
              " micro-batches of the window have been through `backward`; call `step`");
  return term.counts[done_];
}

}  // namespace isoloss::engine
