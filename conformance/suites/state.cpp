#include <algorithm>

#include "isoloss/conformance/draw.h"
#include "isoloss/conformance/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

// Everything that has state is in use: a factor that has grown or is about to, momentum, a schedule, master weights.
const Scenario kResume{
    .name = "state/resume",
    .lacks = needs({Feature::kResume}),
    .draw =
        [](const Declaration& declaration) {
          Shape shape = draw_small_shape(declaration, /*steps=*/3);
          shape.dtype = in_turn(declaration.dtypes);
          Case c = draw_case(declaration, shape);
          if (c.scaler && declaration.has(Feature::kDynamicScale)) c.scaler = {.initial = 32, .growth_interval = 2};
          add_optimizer_state(declaration, c);
          c.resume_after = between(1, 2);
          return c;
        },
    .covers = [](const Case& c) { return c.resume_after > 0; },
};

Judgement judge_resumed_state(const Trial& trial) {
  Judgement worst = judge_update(trial);
  if (trial.c.scaler && trial.c.scaler->is_dynamic()) keep_worse(worst, judge_scale(trial));
  return worst;
}

Case draw_evaluation(const Declaration& declaration, bool ragged, Counts counts) {
  const int world_size = growing(1, declaration.max_world);
  const int batch_size = between(2, 3);
  const int round = world_size * batch_size;
  const int size = (between(1, 2) * round) + (ragged ? between(1, round - 1) : 0);
  Case c = draw_case(declaration, {.accumulation_steps = size, .counts = counts, .rows = 1});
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
  return {.name = name,
          .lacks = needs({Feature::kEvaluation}),
          .draw = [=](const Declaration& declaration) { return draw_evaluation(declaration, ragged, Counts::kEqual); },
          .covers = [=](const Case& c) { return c.evaluate && has_equal_samples(c) && is_ragged(c) == ragged; }};
}

const Scenario kUnevenEvaluation{
    .name = "state/evaluation-uneven-tokens",
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (const auto reason = needs({Feature::kEvaluation})(declaration)) return reason;
      if (declaration.reduction == Reduction::kTokenMean) return std::nullopt;
      return "the reduction is batch-mean";
    },
    .draw = [](const Declaration& declaration) { return draw_evaluation(declaration, one_in(2), Counts::kUneven); },
    .covers = [](const Case& c) { return c.evaluate && !has_equal_samples(c); },
};

}  // namespace

Suite state_suite() {
  const Scenario whole = evaluation("state/evaluation", /*ragged=*/false);
  const Scenario ragged = evaluation("state/evaluation-ragged-tail", /*ragged=*/true);
  return {"state",
          "a resumed run equals an unbroken one, and evaluation does not depend on the split",
          {{"state/resume-loss", "a resumed run reports the losses of an unbroken one", kResume, judge_loss},
           {"state/resume-update", "a resumed run has the updates and fp16 factors of an unbroken one", kResume,
            judge_resumed_state},
           {whole.name, "the evaluation loss does not depend on batch size or world size", whole, judge_loss},
           {ragged.name, "it counts each sample once when the last batches are short or missing", ragged, judge_loss},
           {kUnevenEvaluation.name, "it is the mean over targets when their counts differ", kUnevenEvaluation,
            judge_loss}}};
}

}  // namespace isoloss::conformance
