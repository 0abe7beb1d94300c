#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

Scenario scenario_of(const Objective& objective) {
  return {.name = "objectives/" + objective,
          .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
            if (const auto reason = lacks_loss(declaration, objective)) return reason;
            if (!declaration.has(Dtype::kFp32)) return declaration.why_not("fp32", "the dtype");
            return std::nullopt;
          },
          .draw =
              [=](const Declaration& declaration) {
                Shape shape = draw_small_shape(declaration);
                shape.dtype = Dtype::kFp32;
                shape.objective = objective;
                return draw_case(declaration, shape);
              },
          .covers = [=](const Case& c) { return c.objective == objective; },
          .effort = Effort::kHalf,
          .exercises = {objective}};
}

std::vector<Objective> policy_losses(const Declaration& declaration) {
  std::vector<Objective> losses = declaration.losses;
  std::erase_if(losses, [](const Objective& loss) { return !loss.starts_with("grpo-") && loss != kAnswers; });
  return losses;
}

// In the second update, the old policy is no longer the one that is trained.
const Scenario kRollout{
    .name = "objectives/rollout",
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (const auto reason = needs({Feature::kRollouts})(declaration)) return reason;
      if (policy_losses(declaration).empty()) return "the subject declares no grpo loss";
      if (!declaration.has(Dtype::kFp32)) return declaration.why_not("fp32", "the dtype");
      return std::nullopt;
    },
    .draw =
        [](const Declaration& declaration) {
          Shape shape = draw_small_shape(declaration);
          shape.dtype = Dtype::kFp32;
          shape.objective = policy_losses(declaration).front();
          Case c = draw_case(declaration, shape);
          c.updates_per_rollout = 2;
          c.steps.resize(2, Step(c.steps.front()));
          return c;
        },
    .covers = [](const Case& c) { return c.updates_per_rollout > 1 && c.steps.size() > 1; },
    .effort = Effort::kHalf,
    .exercises = {name_of(Feature::kRollouts)},
    .is_apart = true,
};

}  // namespace

// A loop often normalises each of its losses in a branch of its own. The precision suite tries them in 16 bits.
Suite objectives_suite() {
  std::vector<Property> properties;
  for (const Objective& objective : all_objectives()) {
    if (objective == kCausalLm || objective == kTwoHeads) continue;
    add_loss_and_update(properties, scenario_of(objective), "an fp32 model has the " + objective + " loss");
  }
  add_loss_and_update(properties, kRollout, "one rollout serves two updates");
  return {"objectives", "the other declared losses do not depend on the split either", properties};
}

}  // namespace isoloss::conformance
