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

}  // namespace

// A loop often normalises each of its losses in a branch of its own. The precision suite tries them in 16 bits.
Suite objectives_suite() {
  std::vector<Property> properties;
  for (const Objective& objective : all_objectives()) {
    if (objective == kCausalLm || objective == kTwoHeads) continue;
    add_loss_and_update(properties, scenario_of(objective), "an fp32 model has the " + objective + " loss");
  }
  return {"objectives", "the other declared losses do not depend on the split either", properties};
}

}  // namespace isoloss::conformance
