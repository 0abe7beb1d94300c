#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/suites/splits.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {

// Splitting a batch into micro-batches on one rank must change neither the loss that the user sees nor the update.
Suite accumulation_suite() {
  const Axis axis{
      .suite = "accumulation",
      .lacks = [](const Declaration&) { return std::nullopt; },
      .draw = [](const Declaration&) { return Shape{.accumulation_steps = growing(2, 16)}; },
      .covers = [](const Case& c) { return c.world_size() == 1; },
  };
  return {axis.suite, "loss and update do not depend on gradient accumulation", split_properties(axis)};
}

}  // namespace isoloss::conformance
