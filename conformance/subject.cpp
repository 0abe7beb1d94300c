#include "isoloss/conformance/subject.h"

namespace isoloss::conformance {

std::string Declaration::why_not(const std::string& name, const std::string& kind) const {
  return lacks.contains(name) ? lacks.at(name) : "the subject does not declare " + kind + " " + name;
}

bool admits(const Declaration& declaration, const Case& c) {
  if (c.world_size() > declaration.max_world) return false;
  if (declaration.one_step && c.steps.size() > 1) return false;
  if (c.resume_after >= std::ssize(c.steps)) return false;
  if ((declaration.uniform_rows || c.uniform_shapes) && !c.evaluate && !has_uniform_rows(c)) return false;
  if (!declaration.empty_step && has_empty_step(c)) return false;
  // An empty micro-batch has no mean.
  return (c.reduction == Reduction::kTokenMean && c.model.returns == Returns::kLogits) || !has_empty_micro_batch(c);
}

}  // namespace isoloss::conformance
