#include "isoloss/engine/means.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "isoloss/engine/replicas.h"
#include "isoloss/kernels/torch/multi_tensor.h"

namespace isoloss::engine {

void check_scalar(const char* op, const std::string& name, const at::Tensor& mean) {
  TORCH_CHECK_VALUE(mean.defined(), op, ": '", name, "' must be a scalar, but is undefined");
  TORCH_CHECK_VALUE(mean.dim() == 0, op, ": '", name, "' must be a scalar, but has shape ", mean.sizes());
  TORCH_CHECK_VALUE(mean.is_floating_point(), op, ": '", name, "' must be floating-point, but is ", mean.scalar_type());
}

RunningMeans::RunningMeans(const std::vector<std::string>& names, at::Device device) {
  for (const std::string& name : names) slots_[name] = {};
  int64_t size = 0;
  for (auto& [name, slot] : slots_) slot.index = size++;
  sums_ = at::zeros({size}, at::device(device).dtype(at::kDouble));
}

void RunningMeans::check(const char* op, const Losses& losses) const {
  for (const auto& [name, loss] : losses) {
    TORCH_CHECK_VALUE(slots_.contains(name), op, ": a loss must belong to a declared term, but none is named '", name,
                      "'");
    check_scalar(op, name, loss.mean);
    TORCH_CHECK_VALUE(loss.targets >= 0, op, ": the count of '", name, "' must not be negative, but is ", loss.targets);
    TORCH_CHECK_VALUE(loss.divisor() >= 0, op, ": the sum of the weights of '", name, "' must not be negative, but is ",
                      loss.divisor());
  }
}

void RunningMeans::add(const Losses& losses) {
  for (const auto& [name, loss] : losses) {
    if (loss.divisor() == 0) continue;
    Slot& slot = slots_.at(name);
    const at::Tensor mean = loss.mean.detach().to(sums_.device());
    ops::scale_accumulate({sums_[slot.index]}, {mean}, loss.divisor(), /*accumulate=*/true);
    slot.count += loss.targets;
    slot.divisor += loss.divisor();
  }
}

Means RunningMeans::over_ranks(c10d::ProcessGroup& group) const {
  // Counts are exact in float64, so they share the message.
  std::vector<double> counts;
  for (const auto& [name, slot] : slots_) counts.insert(counts.end(), {static_cast<double>(slot.count), slot.divisor});
  const at::Tensor totals = all_reduce(group, at::cat({sums_, at::tensor(counts).to(sums_.device())})).cpu();

  Means means;
  const auto* total = totals.const_data_ptr<double>();
  for (const auto& [name, slot] : slots_) {
    const double count = total[sums_.numel() + (2 * slot.index)];
    const double divisor = total[sums_.numel() + (2 * slot.index) + 1];
    means[name] = {.value = divisor > 0 ? total[slot.index] / divisor : 0, .count = static_cast<int64_t>(count)};
  }
  return means;
}

}  // namespace isoloss::engine
