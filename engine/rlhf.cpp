#include "isoloss/engine/rlhf.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/rlhf.h"

namespace isoloss::engine {
namespace {

using ops::check_alike;
using ops::check_matrix;
using ops::check_not_negative;
using ops::Kind;

// The fused ops compute in fp32. ATen serves float64, a loss in the model's own dtype, and devices without kernels.
bool has_kernel(at::TensorList inputs, bool compute_fp32_loss) {
  return ops::has_kernels(inputs[0].device()) && (compute_fp32_loss || inputs[0].scalar_type() == at::kFloat) &&
         std::ranges::all_of(inputs, [](const at::Tensor& input) { return ops::kernel_dtype(input).has_value(); });
}

int64_t targets_in(const at::Tensor& response) { return response.sum().item<int64_t>(); }

at::ScalarType loss_dtype(const at::Tensor& output, bool compute_fp32_loss) {
  return compute_fp32_loss ? at::promote_types(output.scalar_type(), at::kFloat) : output.scalar_type();
}

// Masking the inputs, and not only the losses, keeps a NaN in the padding out of the gradient.
at::Tensor within(const at::Tensor& mask, const at::Tensor& values, at::ScalarType dtype) {
  return at::where(mask, values.to(dtype), 0);
}

// The losses must be 0 outside the response.
Loss response_mean(const at::Tensor& losses, const at::Tensor& response) {
  const int64_t targets = targets_in(response);
  return {losses.sum() / std::max<int64_t>(targets, 1), targets};
}

// [P, 1]: the count of positions before each sequence's end.
at::Tensor lengths(const at::Tensor& ids, const PairwiseRewardOptions& options) {
  return ids.eq(options.pad_token).cumsum(1).le(options.num_padding_at_beginning).sum(1, /*keepdim=*/true);
}

at::Tensor clipped_costs(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                         const at::Tensor& response, double clip, at::ScalarType dtype) {
  const at::Tensor ratio = (within(response, log_probs, dtype) - within(response, old_log_probs.detach(), dtype)).exp();
  const at::Tensor cost = -within(response, advantages.detach(), dtype);
  return at::maximum(cost * ratio, cost * ratio.clamp(1 - clip, 1 + clip));
}

// [B, T]: log_probs - reference_log_probs on the response, and 0 elsewhere.
at::Tensor log_ratios(const char* op, const Answers& answers, bool compute_fp32_loss) {
  check_alike(op, {{"log_probs", answers.log_probs},
                   {"reference_log_probs", answers.reference_log_probs},
                   {"response", answers.response, Kind::kMask}});
  check_matrix(op, "log_probs", answers.log_probs);
  const at::ScalarType dtype = loss_dtype(answers.log_probs, compute_fp32_loss);
  return within(answers.response, answers.log_probs, dtype) -
         within(answers.response, answers.reference_log_probs.detach(), dtype);
}

Loss row_mean(const at::Tensor& losses) {
  return {losses.sum() / std::max<int64_t>(losses.size(0), 1), losses.size(0)};
}

}  // namespace

PairwiseReward pairwise_reward_loss(const at::Tensor& chosen_ids, const at::Tensor& rejected_ids,
                                    const at::Tensor& chosen_rewards, const at::Tensor& rejected_rewards,
                                    const PairwiseRewardOptions& options) {
  constexpr const char* kOp = "pairwise_reward_loss";
  check_alike(kOp, {{"chosen_ids", chosen_ids, Kind::kIds},
                    {"rejected_ids", rejected_ids, Kind::kIds},
                    {"chosen_rewards", chosen_rewards},
                    {"rejected_rewards", rejected_rewards}});
  check_matrix(kOp, "chosen_ids", chosen_ids);
  check_not_negative(kOp, "num_padding_at_beginning", static_cast<double>(options.num_padding_at_beginning));
  const int64_t pairs = chosen_ids.size(0);
  const int64_t length = chosen_ids.size(1);
  if (has_kernel({chosen_rewards, rejected_rewards}, options.compute_fp32_loss)) {
    const ops::PairwiseReward fused =
        ops::pairwise_reward_loss(chosen_ids, rejected_ids, chosen_rewards, rejected_rewards, options.pad_token,
                                  options.num_padding_at_beginning);
    return {{fused.loss, pairs}, fused.chosen_scores, fused.rejected_scores};
  }

  const at::Tensor chosen_lengths = lengths(chosen_ids, options);
  const at::Tensor rejected_lengths = lengths(rejected_ids, options);
  const at::Tensor positions = at::arange(length, chosen_lengths.options());
  const at::Tensor differ = chosen_ids.ne(rejected_ids);
  const at::Tensor span = at::where(differ.any(1, /*keepdim=*/true),
                                    differ.cumsum(1).gt(0) & positions.lt(chosen_lengths.maximum(rejected_lengths)),
                                    positions.eq(length - 1));
  const at::Tensor span_sizes = span.sum(1);
  const at::Tensor empty = chosen_lengths.minimum(rejected_lengths).eq(0).flatten();
  const at::Tensor bad = (empty | span_sizes.eq(0)).nonzero();
  if (bad.numel() > 0) {
    const auto pair = bad[0].item<int64_t>();
    TORCH_CHECK_VALUE(false, kOp, ": a pair needs tokens to compare before pad token ", options.pad_token,
                      " ends it, but pair ", pair,
                      empty[pair].item<bool>() ? " has an empty sequence" : " differs only after both ends",
                      " (num_padding_at_beginning is ", options.num_padding_at_beginning, ")");
  }

  const at::ScalarType dtype = loss_dtype(chosen_rewards, options.compute_fp32_loss);
  const at::Tensor margins = within(span, chosen_rewards, dtype) - within(span, rejected_rewards, dtype);
  const at::Tensor losses = at::where(span, -at::log_sigmoid(margins), 0).sum(1) / span_sizes;
  return {.loss = {losses.sum() / std::max<int64_t>(pairs, 1), pairs},
          .chosen_scores = chosen_rewards.gather(1, chosen_lengths - 1).squeeze(1).to(dtype),
          .rejected_scores = rejected_rewards.gather(1, rejected_lengths - 1).squeeze(1).to(dtype)};
}

Loss ppo_actor_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                    const at::Tensor& response, const PpoLossOptions& options) {
  constexpr const char* kOp = "ppo_actor_loss";
  check_alike(kOp, {{"log_probs", log_probs},
                    {"old_log_probs", old_log_probs},
                    {"advantages", advantages},
                    {"response", response, Kind::kMask}});
  check_not_negative(kOp, "clip", options.clip);
  if (has_kernel({log_probs, old_log_probs, advantages}, options.compute_fp32_loss)) {
    return {ops::ppo_actor_loss(log_probs, old_log_probs, advantages, response, options.clip), targets_in(response)};
  }
  const at::ScalarType dtype = loss_dtype(log_probs, options.compute_fp32_loss);
  return response_mean(clipped_costs(log_probs, old_log_probs, advantages, response, options.clip, dtype), response);
}

Loss ppo_critic_loss(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                     const at::Tensor& response, const PpoLossOptions& options) {
  constexpr const char* kOp = "ppo_critic_loss";
  check_alike(
      kOp, {{"values", values}, {"old_values", old_values}, {"returns", returns}, {"response", response, Kind::kMask}});
  check_not_negative(kOp, "clip", options.clip);
  if (has_kernel({values, old_values, returns}, options.compute_fp32_loss)) {
    return {ops::ppo_critic_loss(values, old_values, returns, response, options.clip), targets_in(response)};
  }
  const at::ScalarType dtype = loss_dtype(values, options.compute_fp32_loss);
  const at::Tensor value = within(response, values, dtype);
  const at::Tensor old_value = within(response, old_values.detach(), dtype);
  const at::Tensor goal = within(response, returns.detach(), dtype);
  const at::Tensor clipped = value.clamp(old_value - options.clip, old_value + options.clip);
  return response_mean(at::maximum((value - goal).square(), (clipped - goal).square()) / 2, response);
}

at::Tensor ppo_rewards(const at::Tensor& log_probs, const at::Tensor& reference_log_probs, const at::Tensor& scores,
                       const at::Tensor& response, const PpoRewardOptions& options) {
  constexpr const char* kOp = "ppo_rewards";
  check_alike(
      kOp,
      {{"log_probs", log_probs}, {"reference_log_probs", reference_log_probs}, {"response", response, Kind::kMask}});
  check_matrix(kOp, "log_probs", log_probs);
  check_alike(kOp, {{"the response's rows", response.any(1), Kind::kMask}, {"scores", scores}});
  check_not_negative(kOp, "kl", options.kl);
  check_not_negative(kOp, "score_clip", options.score_clip);
  const c10::NoGradGuard no_grad;
  const at::ScalarType dtype = loss_dtype(log_probs, options.compute_fp32_loss);
  const at::Tensor is_last = response & response.flip(1).cumsum(1).flip(1).eq(1);
  const at::Tensor score = scores.to(dtype).clamp(-options.score_clip, options.score_clip).unsqueeze(1);
  return options.kl * (within(response, reference_log_probs, dtype) - within(response, log_probs, dtype)) +
         within(is_last, score, dtype);
}

Advantages ppo_advantages(const at::Tensor& rewards, const at::Tensor& values, const at::Tensor& response,
                          const PpoAdvantageOptions& options) {
  constexpr const char* kOp = "ppo_advantages";
  check_alike(kOp, {{"rewards", rewards}, {"values", values}, {"response", response, Kind::kMask}});
  check_matrix(kOp, "rewards", rewards);
  TORCH_CHECK_VALUE(0 <= options.gamma && options.gamma <= 1 && 0 <= options.lambda && options.lambda <= 1, kOp,
                    ": gamma and lambda must be in [0, 1], but got ", options.gamma, " and ", options.lambda);
  const c10::NoGradGuard no_grad;
  const at::ScalarType dtype = loss_dtype(values, options.compute_fp32_loss);
  const at::Tensor value = within(response, values, dtype);
  // With each row's response moved to its front, the next token is the next column, and zeros follow the last.
  const at::Tensor order = (~response).to(at::kByte).argsort(/*stable=*/true, /*dim=*/1, /*descending=*/false);
  const at::Tensor packed_values = value.gather(1, order);
  const at::Tensor sums = within(response, rewards, dtype).gather(1, order) - packed_values;
  sums.slice(1, 0, -1).add_(packed_values.slice(1, 1), options.gamma);
  // Each pass doubles how far the discounted sums reach, so there are log2(T) of them and not T.
  double discount = options.gamma * options.lambda;
  for (int64_t reach = 1; reach < sums.size(1); reach *= 2, discount *= discount) {
    sums.slice(1, 0, -reach).add_(sums.slice(1, reach) * discount);
  }
  const at::Tensor advantages = sums.scatter(1, order, sums);
  return {.advantages = advantages, .returns = advantages + value};
}

Loss dpo_loss(const Answers& chosen, const Answers& rejected, const DpoOptions& options) {
  constexpr const char* kOp = "dpo_loss";
  const at::Tensor of_chosen = log_ratios(kOp, chosen, options.compute_fp32_loss).sum(1);
  const at::Tensor of_rejected = log_ratios(kOp, rejected, options.compute_fp32_loss).sum(1);
  check_alike(kOp, {{"the chosen rows", of_chosen}, {"the rejected rows", of_rejected}});
  check_not_negative(kOp, "beta", options.beta);
  return row_mean(-at::log_sigmoid(options.beta * (of_chosen - of_rejected)));
}

at::Tensor group_advantages(const at::Tensor& rewards, double epsilon) {
  constexpr const char* kOp = "group_advantages";
  ops::check_kind(kOp, {"rewards", rewards});
  TORCH_CHECK_VALUE(rewards.dim() == 2 && rewards.size(1) > 1, kOp,
                    ": rewards must have the shape [prompts, G] with G > 1, but got ", rewards.sizes());
  check_not_negative(kOp, "epsilon", epsilon);
  const at::Tensor wide = rewards.detach().to(loss_dtype(rewards, /*compute_fp32_loss=*/true));
  return (wide - wide.mean(1, /*keepdim=*/true)) / (wide.std(1, /*unbiased=*/true, /*keepdim=*/true) + epsilon);
}

Loss grpo_loss(const Answers& answers, const at::Tensor& old_log_probs, const at::Tensor& advantages,
               const GrpoOptions& options) {
  constexpr const char* kOp = "grpo_loss";
  const at::Tensor& response = answers.response;
  ops::check_kind(kOp, {"log_probs", answers.log_probs});
  // Both terms read this one copy, so that the sum of their gradients is rounded once.
  const at::Tensor log_probs = answers.log_probs.to(loss_dtype(answers.log_probs, options.compute_fp32_loss));
  const at::Tensor apart =
      -log_ratios(kOp, {log_probs, answers.reference_log_probs, response}, options.compute_fp32_loss);
  const at::Tensor lengths = response.sum(1);
  check_alike(kOp, {{"log_probs", answers.log_probs}, {"old_log_probs", old_log_probs}});
  check_alike(kOp, {{"the response's rows", lengths, Kind::kIds}, {"advantages", advantages}});
  check_not_negative(kOp, "clip", options.clip);
  check_not_negative(kOp, "beta", options.beta);
  TORCH_CHECK_VALUE(options.normaliser != Normaliser::kConstant || options.max_length > 0, kOp,
                    ": the constant normaliser needs a positive max_length, but it is ", options.max_length);
  at::Tensor losses =
      clipped_costs(log_probs, old_log_probs, advantages.unsqueeze(1), response, options.clip, apart.scalar_type());
  // Far from the reference the exponential overflows, and 0 times that is NaN.
  if (options.beta > 0) losses = losses + options.beta * (apart.expm1() - apart);
  if (options.normaliser == Normaliser::kToken) return response_mean(losses, response);
  if (options.normaliser == Normaliser::kSequence) return row_mean(losses.sum(1) / lengths.clamp_min(1));
  return row_mean(losses.sum(1) / options.max_length);
}

}  // namespace isoloss::engine
