#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/splits.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {

// Splitting a batch over ranks, with or without accumulation on each, must change neither the loss nor the update.
Suite world_suite() {
  const Axis axis{
      .suite = "world",
      .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
        if (declaration.max_world < 2) return "the world size is limited to 1";
        return std::nullopt;
      },
      .draw =
          [](const Declaration& declaration) {
            return Shape{.world_size = growing(2, declaration.max_world),
                         .accumulation_steps = is_first_case() ? between(2, 3)
                                               : one_in(12)    ? between(5, 16)
                                                               : between(1, 4)};
          },
      .covers = [](const Case& c) { return c.world_size() > 1; },
  };
  std::vector<Property> properties = split_properties(axis);
  properties.push_back(
      {"world/replicas-agree", "all ranks hold the same weights after each step", any_split(axis), judge_replicas});
  return {axis.suite, "loss and update do not depend on the number of ranks", properties};
}

}  // namespace isoloss::conformance
