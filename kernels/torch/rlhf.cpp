#include "isoloss/kernels/torch/rlhf.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <stdexcept>
#include <tuple>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/scaled.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using In = const Tensor&;

struct MeanTensors {
  Tensor mean, slopes, inverse_count, shares;

  MeanTensors(In like, int64_t share_count)
      : mean(at::empty({}, like.options().dtype(at::kFloat))),
        slopes(at::empty(like.sizes(), mean.options())),
        inverse_count(at::empty({}, mean.options())),
        shares(at::empty({share_count, 2}, like.options().dtype(at::kDouble))) {}

  kernels::MeanOutputs pointers() const {
    return {static_cast<kernels::Share*>(shares.mutable_data_ptr()), slopes.mutable_data_ptr<float>(),
            mean.mutable_data_ptr<float>(), inverse_count.mutable_data_ptr<float>()};
  }
};

kernels::Values values_of(In dense) { return {dense.const_data_ptr(), *kernel_dtype(dense)}; }

// The mean, the slopes of the sum, and one over the count.
std::tuple<Tensor, Tensor, Tensor> ppo_forward(In current, In old, In goal, In response, double clip, bool actor) {
  const char* const op = actor ? "ppo_actor_loss" : "ppo_critic_loss";
  check_alike(op, {{actor ? "log_probs" : "values", current, Kind::kKernelReal},
                   {actor ? "old_log_probs" : "old_values", old, Kind::kKernelReal},
                   {actor ? "advantages" : "returns", goal, Kind::kKernelReal},
                   {"response", response, Kind::kMask}});
  check_not_negative(op, "clip", clip);
  const OnDevice device(op, current.device());
  const Tensor dense[] = {current.contiguous(), old.contiguous(), goal.contiguous(), response.contiguous()};
  const MeanTensors out(current, (current.numel() + kernels::kPpoChunkSize - 1) / kernels::kPpoChunkSize);
  device->rlhf.ppo(
      {actor ? kernels::PpoLoss::kActor : kernels::PpoLoss::kCritic, values_of(dense[0]), values_of(dense[1]),
       values_of(dense[2]), dense[3].const_data_ptr<bool>(), current.numel(), static_cast<float>(clip), out.pointers()},
      device.queue());
  return {out.mean, out.slopes, out.inverse_count};
}

// The same three, and the ends [2, P].
std::tuple<Tensor, Tensor, Tensor, Tensor> pairwise_forward(In chosen_ids, In rejected_ids, In chosen, In rejected,
                                                            int64_t pad_token, int64_t leading_pads) {
  constexpr const char* kOp = "pairwise_reward_loss";
  check_alike(kOp, {{"chosen_ids", chosen_ids, Kind::kIds},
                    {"rejected_ids", rejected_ids, Kind::kIds},
                    {"chosen_rewards", chosen, Kind::kKernelReal},
                    {"rejected_rewards", rejected, Kind::kKernelReal}});
  check_matrix(kOp, "chosen_ids", chosen_ids);
  check_not_negative(kOp, "num_padding_at_beginning", static_cast<double>(leading_pads));
  const OnDevice device(kOp, chosen.device());
  const Tensor dense[] = {chosen_ids.to(at::kLong).contiguous(), rejected_ids.to(at::kLong).contiguous(),
                          chosen.contiguous(), rejected.contiguous()};
  const int64_t pairs = chosen.size(0);
  const MeanTensors out(chosen, pairs);
  const Tensor ends = at::empty({2, pairs}, dense[0].options());
  try {
    device->rlhf.pairwise_reward({dense[0].const_data_ptr<int64_t>(), dense[1].const_data_ptr<int64_t>(),
                                  values_of(dense[2]), values_of(dense[3]), pairs, chosen.size(1), pad_token,
                                  leading_pads, ends.mutable_data_ptr<int64_t>(), out.pointers()},
                                 device.queue());
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }
  return {out.mean, out.slopes, out.inverse_count, ends};
}

// Attaches a mean, with the slopes that its kernel left, to the input that it rises with and to one that it falls with.
struct MeanWithSlopes : torch::autograd::Function<MeanWithSlopes> {
  static Tensor forward(AutogradContext* context, In input, const std::optional<Tensor>& opposite, In mean, In slopes,
                        In inverse_count) {
    context->save_for_backward({input, opposite.value_or(Tensor()), slopes, inverse_count});
    return mean.clone();
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    const Tensor factor = upstream[0] * saved[3];
    variable_list gradients(5);
    gradients[0] = scaled_like(saved[0], saved[2], factor);
    if (saved[1].defined()) gradients[1] = scaled_like(saved[1], saved[2], -factor);
    return gradients;
  }
};

// Through the dispatcher, so that torch.compile sees the call, and outside autograd.
template <auto kFunction, class... Arguments>
auto call(const char* name, const Arguments&... arguments) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<std::remove_pointer_t<decltype(kFunction)>>();
  const c10::NoGradGuard no_grad;
  return op.call(arguments...);
}

Tensor ppo_loss(In current, In old, In goal, In response, double clip, bool actor) {
  const auto [mean, slopes, inverse_count] =
      call<ppo_forward>("isoloss::ppo_forward", current, old, goal, response, clip, actor);
  return MeanWithSlopes::apply(current, std::optional<Tensor>(), mean, slopes, inverse_count);
}

std::tuple<Tensor, Tensor, Tensor> pairwise(In chosen_ids, In rejected_ids, In chosen, In rejected, int64_t pad_token,
                                            int64_t leading_pads) {
  const auto [mean, slopes, inverse_count, ends] = call<pairwise_forward>(
      "isoloss::pairwise_reward_forward", chosen_ids, rejected_ids, chosen, rejected, pad_token, leading_pads);
  const Tensor last = (ends - 1).unsqueeze(2);
  return {MeanWithSlopes::apply(chosen, std::optional(rejected), mean, slopes, inverse_count),
          chosen.gather(1, last.select(0, 0)).squeeze(1).to(at::kFloat),
          rejected.gather(1, last.select(0, 1)).squeeze(1).to(at::kFloat)};
}

}  // namespace

PairwiseReward pairwise_reward_loss(In chosen_ids, In rejected_ids, In chosen_rewards, In rejected_rewards,
                                    int64_t pad_token, int64_t num_padding_at_beginning) {
  const auto [loss, chosen_scores, rejected_scores] =
      pairwise(chosen_ids, rejected_ids, chosen_rewards, rejected_rewards, pad_token, num_padding_at_beginning);
  return {loss, chosen_scores, rejected_scores};
}

Tensor ppo_actor_loss(In log_probs, In old_log_probs, In advantages, In response, double clip) {
  return ppo_loss(log_probs, old_log_probs, advantages, response, clip, true);
}

Tensor ppo_critic_loss(In values, In old_values, In returns, In response, double clip) {
  return ppo_loss(values, old_values, returns, response, clip, false);
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  library.def(
      "ppo_actor_loss(Tensor log_probs, Tensor old_log_probs, Tensor advantages, Tensor response, float clip=0.2) "
      "-> Tensor",
      ppo_actor_loss);
  library.def(
      "ppo_critic_loss(Tensor values, Tensor old_values, Tensor returns, Tensor response, float clip=0.2) -> Tensor",
      ppo_critic_loss);
  library.def(
      "pairwise_reward_loss(Tensor chosen_ids, Tensor rejected_ids, Tensor chosen_rewards, Tensor rejected_rewards, "
      "int pad_token, int num_padding_at_beginning=0) -> (Tensor, Tensor, Tensor)",
      pairwise);
  library.def(
      "ppo_forward(Tensor current, Tensor old, Tensor goal, Tensor response, float clip, bool actor) "
      "-> (Tensor, Tensor, Tensor)");
  library.def(
      "pairwise_reward_forward(Tensor chosen_ids, Tensor rejected_ids, Tensor chosen, Tensor rejected, int pad_token, "
      "int leading_pads) -> (Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(isoloss, CompositeExplicitAutograd, library) {
  library.impl("ppo_forward", ppo_forward);
  library.impl("pairwise_reward_forward", pairwise_forward);
}

TORCH_LIBRARY_IMPL(isoloss, Autograd, library) {
  library.impl("ppo_forward", torch::autograd::autogradNotImplementedFallback());
  library.impl("pairwise_reward_forward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace isoloss::ops
