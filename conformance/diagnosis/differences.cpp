// Each probe adds one thing to the one before it: a single row, then left padding, a second row, and further steps. The
// first at which the loss or the update leaves the reference tells what differs. The two are followed separately, so
// that the loss of a subject with another optimizer can still be judged.
#include "isoloss/conformance/diagnosis/differences.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/trace/weights.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

constexpr int kSteps = 6;  // A shuffle leaves so many in their order once in 720 times.

constexpr const char* kUsePlainSgd = "Use plain SGD at case.lr for the check: the update is how it sees the gradient.";

std::string of_optimizer(const std::string& what) {
  return fmt::format("Its optimizer differs: {}. {}", what, kUsePlainSgd);
}

std::vector<std::string> frozen_parameters(const Trial& trial) {
  const Expected& want = trial.expected[0];
  std::vector<std::string> names;
  for (const auto& [name, values] : observed_update(trial, 0)) {
    const Weights due{{name, want.update.at(name)}};
    const bool should_move =
        norm(due) > 100 * rounding_of(trial.c, {{name, want.before.at(name)}}) || norm(due) > norm(want.update) / 2;
    if (should_move && norm({{name, values}}) == 0) names.push_back(name);
  }
  return names;
}

// Adam's first step moves every weight that has a gradient by the same amount.
bool moves_by_signs(const Trial& trial) {
  Weights signs = trial.expected[0].update;
  for (auto& [name, values] : signs) {
    for (double& value : values) value = std::abs(value) < 1e-8 ? 0 : std::copysign(1.0, value);
  }
  const Weights update = observed_update(trial, 0);
  return dot(update, signs) > 0.9 * norm(update) * norm(signs);
}

// The fewest decimal places that hold the reported loss, if they are few.
std::optional<int> decimal_places(const Trial& trial) {
  for (int places = 1; places <= 4; ++places) {
    const double units = reported_loss(trial) * std::pow(10, places);
    const double right = trial.expected[0].exact.loss * std::pow(10, places);
    if (std::abs(units - std::round(units)) <= 2e-7 * std::abs(units) && std::abs(units - right) <= 1) return places;
  }
  return std::nullopt;
}

class Probes {
 public:
  explicit Probes(TrialCache& trials) : trials_(trials), declaration_(trials.runner().declaration()) {}

  Differences run() {
    const Trial* first = run_unsplit(trials_, {kRow});
    if (first == nullptr || (judge_update_and_loss(*first).fails() && is_at_fault(*first))) return {};
    for (const std::string_view row : {kRow, kOneTarget}) {
      if (const Trial* trial = run_unsplit(trials_, {row})) probe_row(*trial, {row});
    }
    if (declaration_.padding == Padding::kAny && !record_of(first->c.objective).needs_unbroken_samples) probe_padding();
    probe_two_rows();
    if (!declaration_.one_step) probe_steps(*first);
    return found_;
  }

 private:
  enum Reach : uint8_t { kLoss = 1, kUpdate = 2, kBoth = 3 };

  void add(Reach reach, std::string sentence) {
    found_.sentences.push_back(std::move(sentence));
    found_.in_loss = found_.in_loss || (reach & kLoss) != 0;
    found_.in_update = found_.in_update || (reach & kUpdate) != 0;
  }

  // It has a known fault, breaks a promise that it made, or gives another result each time.
  bool is_at_fault(const Trial& first) {
    if (misaligns_labels(trials_)) return true;
    const double tolerance = 2 * first.expected[0].loss_tolerance;
    if (first.c.label_smoothing != 0 && judge_loss(first).fails()) {
      Trial unsmoothed = first;
      unsmoothed.c.label_smoothing = 0;
      const double loss = evaluate_instead(trials_, unsmoothed, 0, first.c.steps[0]).loss;
      if (std::abs(reported_loss(first) - loss) <= tolerance) return true;
    }
    const Trial again = trials_.runner().run(first.c, RunMode::kHurried);
    return !is_whole(again) || !(std::abs(reported_loss(again) - reported_loss(first)) <= tolerance);
  }

  // Each is true only for the first probe that shows a difference. A wrong divisor is a fault, and no difference.
  bool loss_differs(const Rows& rows) {
    return !found_.in_loss && !has_proportional_loss(trials_, rows) && !has_imprecise_loss();
  }
  bool direction_differs(const Trial& trial) {
    return !found_.in_update && !factor_of(trial, 0, trial.expected[0].update) && !rounds_gradient_to_16_bits(trials_);
  }
  bool has_imprecise_loss() {
    return rounds_loss_to_16_bits(trials_) || (declaration_.dtypes.front() != Dtype::kFp32 && has_noisy_loss(trials_));
  }

  void add_objective(const Trial& trial) {
    if (trial.c.objective != kCausalLm) {
      // A loss that the user declares is a promise.
      if (!declaration_.is_adapter && record_of(trial.c.objective).has_reference) return;
      return add(kBoth, fmt::format("Its objective differs: it reports {:.6f} where the reference has {:.6f}.",
                                    reported_loss(trial), trial.expected[0].exact.loss));
    }
    if (has_noisy_loss(trials_)) {
      return add(rounds_loss_to_16_bits(trials_) ? kUpdate : kBoth,
                 "Its precision differs: it computes in 16 bits where the case asks for fp32. Follow case.dtype, and "
                 "declare the dtypes that it can run.");
    }
    add(kBoth,
        fmt::format("Its objective differs: it reports {:.6f} where the mean cross-entropy is {:.6f}, as with a "
                    "z-loss, label smoothing, token weights or dropout. Switch that off for the check, or declare "
                    "label_smoothing; for a Trainer, give --option label_smoothing_factor.",
                    reported_loss(trial), trial.expected[0].exact.loss));
  }

  void probe_row(const Trial& trial, const Rows& rows) {
    if (!found_.in_update && judge_update(trial).fails()) probe_update(trial, rows);
    if (!loss_differs(rows)) return;
    const Trial* other = run_unsplit(trials_, rows, 1);
    if (other != nullptr && decimal_places(trial) && decimal_places(*other)) {
      const int places = std::max(*decimal_places(trial), *decimal_places(*other));
      return add(kLoss, fmt::format("Its log differs: the loss is rounded. Declare loss_resolution=1e-{}.", places));
    }
    add_objective(trial);
  }

  void probe_update(const Trial& trial, const Rows& rows) {
    const Expected& want = trial.expected[0];
    if (const std::vector<std::string> frozen = frozen_parameters(trial); !frozen.empty()) {
      const bool is_all = norm(observed_update(trial, 0)) == 0;
      return add(kBoth, fmt::format("It has frozen weights: {} did not move, as under LoRA or at a learning rate of 0. "
                                    "Train every weight of case.model() for the check.",
                                    is_all               ? "the model"
                                    : frozen.size() == 1 ? frozen.front()
                                                         : fmt::format("{} and {}", frozen.front(),
                                                                       reports::counted(frozen.size() - 1, "other"))));
    }
    if (const std::optional<double> factor = factor_of(trial, 0, want.update)) return probe_size(trial, rows, *factor);
    if (rounds_gradient_to_16_bits(trials_)) return;
    if (moves_by_signs(trial))
      return add(kUpdate, of_optimizer("it moves all weights by the same amount, as Adam does"));
    if (factors_of(trial, 0, {want.update, want.before})) return add(kUpdate, of_optimizer("it has weight decay"));
    if (judge_loss(trial).fails()) return add_objective(trial);
    add(kUpdate,
        fmt::format("Its optimizer or its objective differs: the loss is right, but the update does not follow "
                    "that loss's gradient. Leave out any term that is not logged. {}",
                    kUsePlainSgd));
  }

  // The update has the right direction. A wrong divisor gives it the same factor for any tokens.
  void probe_size(const Trial& trial, const Rows& rows, double factor) {
    for (const int variation : {1, 2}) {
      const Trial* other = run_unsplit(trials_, rows, variation);
      if (other == nullptr || has_factor(*other, 0, factor)) continue;
      return add(kUpdate,
                 of_optimizer(fmt::format("it clips or rescales the gradient unasked, here to a norm of {:.3g}",
                                          norm(observed_update(trial, 0)) / trial.c.lr)));
    }
  }

  static bool has_factor(const Trial& trial, size_t step, double factor) {
    const Weights due = scaled(trial.expected[step].update, factor);
    return distance(observed_update(trial, step), due) <= update_tolerance(trial, step, norm(due));
  }

  void probe_padding() {
    const Trial* trial = run_unsplit(trials_, {kPaddedRow});
    if (trial == nullptr || !(direction_differs(*trial) || loss_differs({kPaddedRow}))) return;
    add(kBoth,
        "Its padding side differs: it needs right padding, and is wrong with padding on the left. Pass the attention "
        "mask to the model, or declare @isoloss.subject(padding=\"right\").");
  }

  void probe_two_rows() {
    const Rows rows{kRow, kSparseRow};
    const Trial* trial = run_unsplit(trials_, rows);
    if (trial == nullptr || trial->c.objective != kCausalLm) return;
    if (!(direction_differs(*trial) || loss_differs(rows))) return;
    if (leaks_between_rows(trials_) || couples_rows(trials_)) return;
    double mean = 0;
    for (const Sample& sample : trial->c.steps[0][0][0])
      mean += evaluate_instead(trials_, *trial, 0, Step(1, Window(1, {sample}))).loss / 2;
    const bool is_per_sequence = std::abs(reported_loss(*trial) - mean) <= 2 * trial->expected[0].loss_tolerance;
    add(kBoth, fmt::format("Its objective differs: {}, where the reference gives each target the same weight. Use the "
                           "mean over targets for the check.",
                           is_per_sequence ? "it takes a mean per sequence" : "it weighs samples in its own way"));
  }

  // Each step is compared with `first`, a run of one step, so that a wrong divisor does not count.
  void probe_steps(const Trial& first) {
    const Trial* trial = found_.in_loss && found_.in_update ? nullptr : run_unsplit(trials_, {kRow}, 0, kSteps);
    if (trial == nullptr) return;
    const double ratio = judge_loss(first).fails() ? reported_loss(first) / first.expected[0].exact.loss : 1;
    const std::optional<double> factor = factor_of(first, 0, first.expected[0].update);
    bool follows_update = factor && !found_.in_update && !rounds_gradient_to_16_bits(trials_);
    const bool follows_loss = has_proportional_loss(trials_, {kRow}) && !has_imprecise_loss();
    for (size_t step = 0; step < trial->expected.size(); ++step) {
      const auto reports = [&](double loss) {
        return std::abs(reported_loss(*trial, step) - (ratio * loss)) <=
               2 * std::max(1.0, std::abs(ratio)) * trial->expected[step].loss_tolerance;
      };
      const auto is_trained_on = [&](const Step& other) {
        const Evaluation instead = evaluate_instead(trials_, *trial, step, other);
        return &other != &trial->c.steps[step] && (reports(instead.loss) || factor_of(*trial, step, instead.gradient));
      };
      const bool has_other_loss = follows_loss && !found_.in_loss && !reports(trial->expected[step].exact.loss);
      const bool has_other_update = follows_update && !has_factor(*trial, step, *factor);
      if (has_other_loss && std::ranges::any_of(trial->c.steps, is_trained_on)) {
        return add(kBoth,
                   "Its order of samples differs: a step trains on another step's samples, as after a shuffle. Switch "
                   "shuffling off for the check.");
      }
      if (has_other_loss) {
        add(kLoss,
            "Its log differs: the first step's loss is right and a later one is not, as with a running average. Report "
            "each step's own loss.");
      }
      if (has_other_update) probe_later_update(*trial, step);
      follows_update = follows_update && !has_other_update;
    }
  }

  void probe_later_update(const Trial& trial, size_t step) {
    const Weights& right = trial.expected[step].update;
    if (factor_of(trial, step, right))
      return add(kUpdate, of_optimizer("its learning rate follows a schedule of its own"));
    const auto factors = step == 0 ? std::nullopt : factors_of(trial, step, {right, observed_update(trial, step - 1)});
    if (!factors) return add(kUpdate, of_optimizer("a step's update depends on the steps before it"));
    // A gradient that is never cleared comes back whole, or divided by a count or an fp16 factor once more.
    if (factors->back() > 0.2 && factors->back() < 0.995) add(kUpdate, of_optimizer("it has momentum unasked"));
  }

  TrialCache& trials_;
  const Declaration& declaration_;
  Differences found_;
};

}  // namespace

bool Differences::account_for(const Judgement& failure) const {
  const bool is_loss =
      failure.aspect == Aspect::kLoss || (failure.aspect == Aspect::kValue && failure.value != "scale");
  return (is_loss && in_loss && failure.observed) || (failure.aspect == Aspect::kUpdate && in_update);
}

std::string Differences::message() const {
  return fmt::format(
      "the subject cannot be judged, since it differs from the reference when nothing is split. {} Or leave it as it "
      "is, and give --objective own to compare it with its own unsplit run.",
      fmt::join(sentences, " "));
}

Differences find_differences(TrialCache& trials) try { return Probes(trials).run(); } catch (const OracleError&) {
  return {};
}

}  // namespace isoloss::conformance
