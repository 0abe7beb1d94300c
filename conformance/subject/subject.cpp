#include "isoloss/conformance/subject/subject.h"

#include <algorithm>
#include <set>

#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::conformance {
namespace {

bool has_one_count_for_each_term(const Case& c) {
  std::set<std::pair<size_t, int>> counts;
  const size_t terms = terms_of(c.objective).size();
  for (const Step& step : c.steps) {
    for (const MicroBatch* batch : micro_batches(step)) {
      for (size_t term = 0; term < terms; ++term) counts.emplace(term, count_of(c, term, *batch));
    }
  }
  return counts.size() == terms;
}

}  // namespace

bool Declaration::has(const Objective& loss) const { return std::ranges::count(losses, loss) > 0; }

bool Declaration::has(Dtype dtype) const { return std::ranges::count(dtypes, dtype) > 0; }

std::string Declaration::why_not(const std::string& name, const std::string& kind) const {
  return lacks.contains(name) ? lacks.at(name) : "the subject does not declare " + kind + " " + name;
}

bool admits(const Declaration& declaration, const Case& c) {
  if (c.world_size() > declaration.max_world) return false;
  if (declaration.one_step && c.steps.size() > 1) return false;
  if (c.resume_after >= std::ssize(c.steps)) return false;
  if ((declaration.uniform_rows || c.uniform_shapes) && !c.evaluate && !has_uniform_rows(c)) return false;
  if (declaration.padding == Padding::kRight && has_left_padding(c)) return false;
  if (!declaration.short_windows && has_short_window(c)) return false;
  if (declaration.equal_counts && !c.evaluate && !has_one_count_for_each_term(c)) return false;
  if (!declaration.empty_step && has_empty_step(c)) return false;
  // An empty micro-batch has no mean.
  return (c.reduction == Reduction::kTokenMean && c.model.returns == Returns::kLogits) || !has_empty_micro_batch(c);
}

}  // namespace isoloss::conformance
