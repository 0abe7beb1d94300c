#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

Case draw_steps(const Declaration& declaration) {
  return draw_case(declaration, draw_small_shape(declaration, /*steps=*/3));
}

const Scenario kMomentum =
    of_feature(Feature::kMomentum, {
                                       .name = "state/momentum",
                                       .draw =
                                           [](const Declaration& declaration) {
                                             Case c = draw_steps(declaration);
                                             c.momentum = 0.5;
                                             return c;
                                           },
                                       .covers = [](const Case& c) { return c.momentum != 0 && c.steps.size() > 1; },
                                       .effort = Effort::kHalf,
                                       .is_apart = true,
                                   });

const Scenario kSchedule =
    of_feature(Feature::kSchedule, {
                                       .name = "state/schedule",
                                       .draw =
                                           [](const Declaration& declaration) {
                                             Case c = draw_steps(declaration);
                                             c.lr_decay = 0.5;
                                             return c;
                                           },
                                       .covers = [](const Case& c) { return c.lr_decay != 1 && c.steps.size() > 1; },
                                       .effort = Effort::kHalf,
                                       .is_apart = true,
                                   });

// Everything that has state is in use: a factor that has grown or is about to, momentum, a schedule, master weights.
// Two steps follow the resume, since an optimizer's state holds the learning rate for the first of them.
Case draw_resumed(const Declaration& declaration, Dtype dtype, int resume_after) {
  Shape shape = draw_small_shape(declaration, /*steps=*/resume_after + 2);
  shape.dtype = dtype;
  Case c = draw_case(declaration, shape);
  if (c.scaler && declaration.has(Feature::kDynamicScale)) c.scaler = {.initial = 32, .growth_interval = 2};
  add_optimizer_state(declaration, c);
  c.resume_after = resume_after;
  return c;
}

const Scenario kResume =
    of_feature(Feature::kResume, {
                                     .name = "state/resume",
                                     .draw =
                                         [](const Declaration& declaration) {
                                           return draw_resumed(declaration, in_turn(declaration.dtypes),
                                                               is_first_case() ? 1 : between(1, 2));
                                         },
                                     .covers = [](const Case& c) { return c.resume_after > 0; },
                                 });

// After three steps, the factor has grown once and is about to grow again.
const Scenario kResumedScaler{
    .name = "state/resume-scale",
    .lacks = needs({Feature::kResume, Feature::kDynamicScale}),
    .draw = [](const Declaration& declaration) { return draw_resumed(declaration, Dtype::kFp16, 3); },
    .covers = [](const Case& c) { return c.resume_after > 0 && c.scaler && c.scaler->is_dynamic(); },
    .effort = Effort::kSingle,
};

Judgement judge_resumed_state(const Trial& trial) {
  Judgement worst = judge_update(trial);
  if (trial.c.scaler && trial.c.scaler->is_dynamic()) keep_worse(worst, judge_scale(trial));
  return worst;
}

Case draw_evaluation(const Declaration& declaration, bool ragged, Counts counts) {
  const int world_size = draw_world_size(declaration);
  const int batch_size = between(2, 3);
  const int round = world_size * batch_size;
  // The first case has several batches on each rank. If it is ragged, one rank has a short batch more than the others.
  const int tail = !ragged ? 0 : is_first_case() ? 1 : between(1, round - 1);
  const int size = ((is_first_case() ? 2 : between(1, 2)) * round) + tail;
  const Objective objective = declaration.custom_model ? usual_objective(declaration) : kCausalLm;
  Case c = draw_case(declaration, {.accumulation_steps = size, .counts = counts, .objective = objective, .rows = 1});
  c.reduction = Reduction::kTokenMean;
  return as_evaluation(c, samples_in_order(c.steps.front()), batch_size, world_size);
}

bool has_equal_samples(const Case& c) {
  const std::vector<Sample> samples = samples_in_order(c.steps.front());
  return std::ranges::all_of(samples,
                             [&](const Sample& sample) { return sample.targets() == samples.front().targets(); });
}

bool is_ragged(const Case& c) {
  return samples_in_order(c.steps.front()).size() % (c.steps[0][0][0].size() * c.world_size()) != 0;
}

// With equal counts in all samples, the mean over samples that a batch-mean subject promises is the mean over targets.
Scenario evaluation(const char* name, bool ragged) {
  return of_feature(
      Feature::kEvaluation,
      {.name = name,
       .draw = [=](const Declaration& declaration) { return draw_evaluation(declaration, ragged, Counts::kEqual); },
       .covers = [=](const Case& c) { return c.evaluate && has_equal_samples(c) && is_ragged(c) == ragged; }});
}

const Scenario kUnevenEvaluation{
    .name = "state/evaluation-uneven-tokens",
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (const auto reason = needs({Feature::kEvaluation})(declaration)) return reason;
      if (declaration.reduction == Reduction::kTokenMean) return lacks_uneven_counts(declaration);
      return "the reduction is batch-mean";
    },
    .draw =
        [](const Declaration& declaration) {
          return draw_evaluation(declaration, !is_first_case() && one_in(2), Counts::kUneven);
        },
    .covers = [](const Case& c) { return c.evaluate && !has_equal_samples(c); },
};

}  // namespace

Suite state_suite() {
  const Scenario whole = evaluation("state/evaluation", /*ragged=*/false);
  const Scenario ragged = evaluation("state/evaluation-ragged-tail", /*ragged=*/true);
  return {
      "state",
      "momentum, the schedule, resuming and evaluation do not depend on the split",
      {{"state/momentum-update", "momentum gathers each step's gradient once", kMomentum, judge_update},
       {"state/schedule-update", "the learning rate falls once a step, whatever the split", kSchedule, judge_update},
       {"state/resume-loss", "a resumed run reports the losses of an unbroken one", kResume, judge_loss},
       {"state/resume-update", "a resumed run has the updates and fp16 factors of an unbroken one", kResume,
        judge_resumed_state},
       {kResumedScaler.name, "a resumed scaler keeps its factor and its count of clean steps", kResumedScaler,
        judge_scale},
       {whole.name, "the evaluation loss does not depend on batch size or world size", whole, judge_loss},
       {ragged.name, "it counts each sample once when the last batches are short or missing", ragged, judge_loss},
       {kUnevenEvaluation.name, "it is the mean over targets when their counts differ", kUnevenEvaluation,
        judge_loss}}};
}

}  // namespace isoloss::conformance
