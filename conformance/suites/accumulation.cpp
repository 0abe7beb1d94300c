#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/splits.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

// The end of an epoch. On several ranks a loader fills it up with repeated samples, so only this suite has it.
const Scenario kShortBatch{
    .name = "accumulation/short-batch",
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (declaration.uniform_shapes || (declaration.uniform_rows && !declaration.short_batches))
        return "the subject declares that all its micro-batches have as many rows";
      return lacks_uneven_counts(declaration);
    },
    .draw =
        [](const Declaration& declaration) {
          const int rows = is_first_case() ? 3 : between(2, 3);
          Case c = draw_case(declaration, {.accumulation_steps = growing(2, 6), .rows = rows});
          MicroBatch& last = c.steps[0][0].back();
          std::ranges::iter_swap(last.begin(), std::ranges::max_element(last, {}, &Sample::targets));
          last.resize(is_first_case() ? 1 : between(1, rows - 1));
          return c;
        },
    .covers = [](const Case& c) { return has_short_batch(c) && !has_short_window(c) && !has_empty_micro_batch(c); },
    .effort = Effort::kHalf,
    .is_apart = true,
    .has_short_batches = true,
};

}  // namespace

// Splitting a batch into micro-batches on one rank must change neither the loss that the user sees nor the update.
Suite accumulation_suite() {
  const Axis axis{
      .suite = "accumulation",
      .lacks = [](const Declaration&) { return std::nullopt; },
      .draw = [](const Declaration&) { return Shape{.accumulation_steps = growing(2, 16)}; },
      .covers = [](const Case& c) { return c.world_size() == 1; },
  };
  std::vector<Property> properties = split_properties(axis);
  add_loss_and_update(properties, kShortBatch, "the last micro-batch has fewer rows");
  return {axis.suite, "loss and update do not depend on gradient accumulation", properties};
}

}  // namespace isoloss::conformance
