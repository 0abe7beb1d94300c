#include "isoloss/conformance/subject.h"

namespace isoloss::conformance {

bool admits(const Declaration& declaration, const Case& c) {
  if (c.world_size() > declaration.max_world) return false;
  if (declaration.uniform_rows && !has_uniform_rows(c)) return false;
  if (!declaration.empty_step && has_empty_step(c)) return false;
  // An empty micro-batch has no mean.
  return c.reduction == Reduction::kTokenMean || !has_empty_micro_batch(c);
}

}  // namespace isoloss::conformance
