#include <algorithm>

#include "isoloss/conformance/draw.h"
#include "isoloss/conformance/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

constexpr int kLongWindow = 64;

std::vector<Dtype> narrow_dtypes(const Declaration& declaration) {
  std::vector<Dtype> dtypes = declaration.dtypes;
  std::erase(dtypes, Dtype::kFp32);
  return dtypes;
}

std::optional<std::string> lacks_narrow_dtype(const Declaration& declaration) {
  if (narrow_dtypes(declaration).empty()) return declaration.why_not("bf16 or fp16", "the dtype");
  return std::nullopt;
}

Case draw_narrow(const Declaration& declaration, Shape shape, Objective objective) {
  shape.dtype = in_turn(narrow_dtypes(declaration));
  // A reward model takes a pad token for the end, and advantages are defined on a response without gaps.
  shape.unbroken = objective == Objective::kReward || objective == Objective::kAdvantages;
  Case c = draw_case(declaration, shape);
  c.objective = objective;
  c.model.value_head = shape.unbroken || objective == Objective::kPpoCritic;
  return c;
}

Scenario scenario_of(Objective objective) {
  return {.name = std::string("precision/") + name_of(objective),
          .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
            if (const auto reason = lacks_narrow_dtype(declaration)) return reason;
            if (std::ranges::count(declaration.losses, objective) > 0) return std::nullopt;
            return declaration.why_not(name_of(objective), "the loss");
          },
          .draw =
              [=](const Declaration& declaration) {
                return draw_narrow(declaration, draw_small_shape(declaration), objective);
              },
          .covers = [=](const Case& c) { return c.objective == objective && c.accumulation_steps < kLongWindow; }};
}

const Scenario kLong{
    .name = "precision/long-window",
    .lacks = lacks_narrow_dtype,
    .draw =
        [](const Declaration& declaration) {
          const Objective objective = in_turn(declaration.losses);
          return draw_narrow(declaration, {.accumulation_steps = kLongWindow, .counts = Counts::kUneven}, objective);
        },
    .covers = [](const Case& c) { return c.accumulation_steps > 1; },
};

}  // namespace

// The model's outputs are exact in its dtype, so any error in the loss beyond fp32's is the loss's own.
Suite precision_suite() {
  std::vector<Property> properties;
  for (const Objective objective : {Objective::kCausalLm, Objective::kLogProbs, Objective::kReward,
                                    Objective::kPpoActor, Objective::kPpoCritic, Objective::kAdvantages}) {
    add_loss_and_update(properties, scenario_of(objective),
                        std::string("a bf16 or fp16 model has the ") + name_of(objective) + " loss");
  }
  properties.push_back({"precision/long-window-loss", "the loss stays exact over 64 micro-batches", kLong, judge_loss});
  return {"precision", "losses of a bf16 or fp16 model are as exact as fp32 allows", properties};
}

}  // namespace isoloss::conformance
