#include "isoloss/engine/shares.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/StringUtil.h>

#include <iomanip>
#include <numeric>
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
         << (term.reduction == Reduction::kTokenMean ? "token" : "batch") << " mean of '" << term.name << "'";
  }
  return text.str();
}

}  // namespace

Shares::Shares(c10d::ProcessGroup& replicas, Window window, at::Device device)
    : window_(std::move(window)), device_(device), means_(names_of(window_), device) {
  const std::string terms = describe_terms(window_);
  TORCH_CHECK_VALUE(same_on_all_ranks(replicas, terms, device),
                    "begin_step: all ranks must give the same terms, with one reduction and one weight for each, but "
                    "they differ; rank ",
                    replicas.getRank(), " has ", terms);

  std::vector<int64_t> counts;
  for (const Term& term : window_.terms()) counts.push_back(std::reduce(term.counts.begin(), term.counts.end()));
  const at::Tensor totals = all_reduce(replicas, at::tensor(counts).to(device)).cpu();
  for (size_t i = 0; i < counts.size(); ++i) {
    counts_per_rank_.push_back(static_cast<double>(totals.const_data_ptr<int64_t>()[i]) / replicas.getSize());
  }
}

Losses Shares::named(const char* op, const at::Tensor& mean) const {
  return named(op, Loss{mean, next_count(op, window_.terms().front())});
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
    const auto& [mean, targets] = given->second;
    TORCH_CHECK_VALUE(term.reduction == Reduction::kBatchMean || targets == count, op, ": '", term.name,
                      "' of micro-batch ", done_, " must have the ", count,
                      " targets that `begin_step` was told, but has ", targets);
    // The mean of nothing may be NaN, which a factor of 0 would keep.
    if (count == 0 || term.weight == 0) continue;
    const double factor = term.weight * static_cast<double>(count) / counts_per_rank_[i];
    const at::Tensor share = mean.to(c10::promoteTypes(mean.scalar_type(), at::kFloat)).mul(factor);
    sum = sum.defined() ? sum.add(share) : share;
  }
  return sum.defined() ? sum : at::zeros({}, at::device(device_).dtype(at::kFloat));
}

void Shares::check_attached(const char* op, const Losses& losses) const {
  for (const Term& term : window_.terms()) {
    if (next_count(op, term) == 0 || term.weight == 0) continue;
    TORCH_CHECK_VALUE(losses.at(term.name).mean.requires_grad(), op, ": '", term.name,
                      "' must require a gradient, but is detached");
  }
}

void Shares::advance(Losses losses) {
  // In a batch mean, a micro-batch counts once whatever its targets.
  for (const Term& term : window_.terms()) {
    if (const auto given = losses.find(term.name); given != losses.end()) given->second.targets = term.counts[done_];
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
