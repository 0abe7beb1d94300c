// Faults of the tensor and the context axis. These are asked only about a failure that goes away without those axes.
// Most are tested on a probe: one micro-batch, on one axis alone, with just the edge that the fault needs.
#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/conformance/case/slices.h"
#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

bool is_wrong_value(const FailedTrial& failed) {
  const Aspect aspect = failed.judgement.aspect;
  return aspect == Aspect::kLoss || aspect == Aspect::kUpdate || aspect == Aspect::kReplicas;
}

int size_of(const Case& c, MeshAxis axis) { return static_cast<int>(c.mesh().along(axis, 0).size()); }

Case probe(const FailedTrial& failed, MeshAxis axis, int variation, Blocks layout = Blocks::kEven) {
  Case c = unsplit_case(failed.trials.runner().declaration(), {kRow, kRow}, variation);
  c.model = failed.c().model;
  c.model.seed = variation;
  c.model.vocab_size = kEvenVocabulary;
  c.dtype = Dtype::kFp32;
  c.objective = kCausalLm;
  c.scaler.reset();
  c.lr = failed.c().lr;
  (axis == MeshAxis::kTensor ? c.tensor : c.context) = size_of(failed.c(), axis);
  lay_out_blocks(c, layout);
  return c;
}

// Whether a prediction holds on the axis's probe, with two sets of tokens.
bool on_probes(const FailedTrial& failed, MeshAxis axis, const std::function<bool(const Trial&)>& predicted,
               Blocks layout = Blocks::kEven) {
  return size_of(failed.c(), axis) > 1 && std::ranges::all_of(std::array{0, 1}, [&](int variation) {
           const Trial& trial = failed.run(probe(failed, axis, variation, layout));
           return trial.observed.status == Trace::Status::kCompleted && is_whole(trial) && predicted(trial);
         });
}

bool on_either_axis(const FailedTrial& failed, const std::function<bool(const Trial&)>& predicted) {
  return on_probes(failed, MeshAxis::kTensor, predicted) || on_probes(failed, MeshAxis::kContext, predicted);
}

bool is_right(const Trial& trial) { return !judge_update_and_loss(trial).fails(); }
bool is_wrong(const Trial& trial) { return judge_update_and_loss(trial).fails(); }

bool has_update_times(const Trial& trial, double factor) {
  return updates_are(trial, [&](size_t step) { return scaled(trial.expected[step].update, factor); });
}

bool has_loss_times(const Trial& trial, double factor) {
  const Expected& want = trial.expected[0];
  return std::abs(reported_loss(trial) - (factor * want.exact.loss)) <= 2 * std::max(1.0, factor) * want.loss_tolerance;
}

// Each weight's update is right, or else the ranks' updates of it add up to the right one, or average to it.
bool has_partial_gradients(const Trial& trial) {
  const double ranks = trial.c.world_size();
  if (!judge_update(trial).fails() || has_update_times(trial, 1 / ranks)) return false;
  const Weights& right = trial.expected[0].update;
  Weights sum = scaled(right, 0);
  for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) sum = plus(sum, observed_update(trial, 0, rank));
  return std::ranges::all_of(right, [&](const auto& entry) {
    const double tolerance = ranks * update_tolerance(trial, 0, norm(right));
    return std::min(distance({entry}, sum), distance(scaled({entry}, ranks), sum)) <= tolerance;
  });
}

// A split layer whose input's gradient is not summed spoils every gradient before it, in each rank's own way.
bool has_copies_apart(const Trial& trial) {
  const double tolerance = 2 * update_tolerance(trial, 0, norm(trial.expected[0].update));
  return !judge_loss(trial).fails() && distance(observed_update(trial, 0, 0), observed_update(trial, 0, 1)) > tolerance;
}

bool replicated_gradient_partial(const FailedTrial& failed) {
  // From the second step on, copies that have parted spoil the loss too.
  const bool may_be_it =
      is_wrong_value(failed) && (failed.judgement.aspect != Aspect::kLoss || failed.c().steps.size() > 1);
  return may_be_it &&
         (on_either_axis(failed, has_partial_gradients) || on_probes(failed, MeshAxis::kTensor, has_copies_apart));
}

// Each context rank counts the whole sequence, and these counts are added up.
bool counts_each_slice_as_whole(const Trial& trial) {
  return has_update_times(trial, 1.0 / trial.c.context) && has_loss_times(trial, 1.0 / trial.c.context);
}

bool world_factor(const FailedTrial& failed) {
  return is_wrong_value(failed) && on_either_axis(failed, [&](const Trial& trial) {
           if (trial.c.context > 1 && counts_each_slice_as_whole(trial)) return false;
           const auto has_factor = failed.judgement.aspect == Aspect::kLoss ? has_loss_times : has_update_times;
           return has_factor(trial, trial.c.world_size()) || has_factor(trial, 1.0 / trial.c.world_size());
         });
}

// The layout is wrong where even blocks are right.
bool needs_blocks(const FailedTrial& failed, Blocks layout) {
  return on_probes(failed, MeshAxis::kContext, is_right) && on_probes(failed, MeshAxis::kContext, is_wrong, layout);
}

bool context_count(const FailedTrial& failed) {
  return is_wrong_value(failed) && (on_probes(failed, MeshAxis::kContext, counts_each_slice_as_whole) ||
                                    (has_uneven_blocks(failed.c()) && needs_blocks(failed, Blocks::kUneven)));
}

bool empty_slice_nan(const FailedTrial& failed) {
  const auto shows_nan = [](const Trial& trial) { return std::isnan(judge_update_and_loss(trial).error); };
  return is_wrong_value(failed) && std::isnan(failed.judgement.error) && has_empty_block(failed.c()) &&
         on_probes(failed, MeshAxis::kContext, is_right, Blocks::kUneven) &&
         on_probes(failed, MeshAxis::kContext, shows_nan, Blocks::kSomeEmpty);
}

bool context_edge(const FailedTrial& failed) {
  return is_wrong_value(failed) && has_target_at_edge(failed.c()) && needs_blocks(failed, Blocks::kEdges);
}

// With all tokens in the first rank's part of the vocabulary, the loss is that of a model which has only this part.
bool shard_as_whole(const FailedTrial& failed) {
  if (failed.c().tensor == 1 || !is_wrong_value(failed) || failed.trials.runner().own_reference() != nullptr)
    return false;
  return std::ranges::all_of(std::array{0, 1}, [&](int variation) {
    Case c = probe(failed, MeshAxis::kTensor, variation);
    const int width = c.model.vocab_size / c.tensor;
    for (Sample& sample : c.steps[0][0][0]) {
      for (int& token : sample.input_ids) token = 1 + (token % (width - 1));
      for (int& label : sample.labels) label = label == kNoTarget ? label : 1 + (label % (width - 1));
    }
    const Trial& trial = failed.run(c);
    if (trial.observed.status != Trace::Status::kCompleted || !is_whole(trial) || !judge_loss(trial).fails())
      return false;
    c.model.vocab_size = width;
    Weights part = trial.initial;
    for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) {
      if (part.contains(name)) part.at(name).resize(static_cast<size_t>(width) * c.model.hidden_size);
    }
    const Evaluation narrow =
        failed.trials.runner().oracle().evaluate(c, part, c.steps[0], right_shares(c, c.steps[0]), Arithmetic::kExact);
    return std::abs(reported_loss(trial) - narrow.loss) <= 4 * trial.expected[0].loss_tolerance;
  });
}

bool vocabulary_uneven(const FailedTrial& failed) {
  return failed.c().model.vocab_size % failed.c().tensor != 0 &&
         failed.is_cured_by([](Case& c) { c.model.vocab_size = kEvenVocabulary; });
}

bool norm_partial(const FailedTrial& failed) {
  return is_wrong_value(failed) && failed.is_cured_by([](Case& c) { c.max_grad_norm.reset(); });
}

}  // namespace

std::vector<Hypothesis> mesh_hypotheses() {
  return {{"replicated-gradient-partial", replicated_gradient_partial, /*is_independent=*/true},
          {"world-factor", world_factor, /*is_independent=*/true},
          {"context-count", context_count, /*is_independent=*/true},
          {"empty-batch-nan", empty_slice_nan, /*is_independent=*/true},
          {"context-edge", context_edge, /*is_independent=*/true},
          {"shard-as-whole", shard_as_whole, /*is_independent=*/true},
          {"vocabulary-uneven", vocabulary_uneven},
          {"norm-partial", norm_partial}};
}

}  // namespace isoloss::conformance
