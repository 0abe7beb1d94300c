#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

constexpr int kLongWindow = 64;
// A bf16 sum of like terms stops growing after about 256 of them.
constexpr int kVeryLongWindow = 384;

std::vector<Dtype> narrow_dtypes(const Declaration& declaration) {
  std::vector<Dtype> dtypes = declaration.dtypes;
  std::erase(dtypes, Dtype::kFp32);
  return dtypes;
}

std::optional<std::string> lacks_narrow_dtype(const Declaration& declaration) {
  if (narrow_dtypes(declaration).empty()) return declaration.why_not("bf16 or fp16", "the dtype");
  return std::nullopt;
}

Case draw_narrow(const Declaration& declaration, Shape shape) {
  shape.dtype = in_turn(narrow_dtypes(declaration));
  return draw_case(declaration, shape);
}

Scenario scenario_of(const Objective& objective) {
  return {.name = "precision/" + objective,
          .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
            if (const auto reason = lacks_narrow_dtype(declaration)) return reason;
            return lacks_loss(declaration, objective);
          },
          .draw =
              [=](const Declaration& declaration) {
                Shape shape = draw_small_shape(declaration);
                shape.objective = objective;
                return draw_narrow(declaration, shape);
              },
          .covers = [=](const Case& c) { return c.objective == objective && c.accumulation_steps < kLongWindow; }};
}

const Scenario kLong{
    .name = "precision/long-window",
    .lacks = lacks_narrow_dtype,
    .draw =
        [](const Declaration& declaration) {
          return draw_narrow(declaration, {.accumulation_steps = kLongWindow,
                                           .counts = draw_usual_counts(declaration),
                                           .objective = in_turn(declaration.losses)});
        },
    .covers = [](const Case& c) { return c.accumulation_steps > 1; },
};

// One micro-batch again and again: roundings that all go the same way add up, as they do in the gradient of a frequent
// token.
const Scenario kGradientSum{
    .name = "precision/gradient-sum",
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (!declaration.master_weights) return "the subject declares that it keeps nothing in fp32";
      return lacks_narrow_dtype(declaration);
    },
    .draw =
        [](const Declaration& declaration) {
          Case c = draw_narrow(declaration, {.rows = 1, .targets = 9});
          Window& window = c.steps[0][0];
          window.resize(kVeryLongWindow, MicroBatch(window.front()));
          c.accumulation_steps = kVeryLongWindow;
          return c;
        },
    .covers = [](const Case& c) { return c.accumulation_steps > 1; },
    .effort = Effort::kSingle,
    .is_apart = true,
};

// The count may be cast to the model's dtype.
const Scenario kManyTargets{
    .name = "precision/many-targets",
    .lacks = lacks_narrow_dtype,
    .draw =
        [](const Declaration& declaration) {
          return draw_narrow(declaration,
                             {.accumulation_steps = declaration.averages_means ? 1 : 2, .counts = Counts::kThousands});
        },
    .covers = [](const Case& c) { return !has_empty_micro_batch(c); },
    .effort = Effort::kSingle,
    .is_apart = true,
};

}  // namespace

// The model's outputs are exact in its dtype, so any error in the loss beyond fp32's is the loss's own.
Suite precision_suite() {
  std::vector<Property> properties;
  for (const Objective& objective : all_objectives()) {
    if (objective == kTwoHeads) continue;
    Scenario scenario = scenario_of(objective);
    if (objective != kCausalLm) scenario.exercises = {objective};
    add_loss_and_update(properties, scenario, "a bf16 or fp16 model has the " + objective + " loss");
  }
  properties.insert(
      properties.end(),
      {{"precision/long-window-loss", "the loss stays exact over 64 micro-batches", kLong, judge_loss},
       {"precision/gradient-sum-update", "the gradient's sum stays exact over 384 micro-batches", kGradientSum,
        judge_update},
       {"precision/many-targets-loss", "the loss stays exact over thousands of targets", kManyTargets, judge_loss}});
  return {"precision", "losses of a bf16 or fp16 model are as exact as fp32 allows", properties};
}

}  // namespace isoloss::conformance
