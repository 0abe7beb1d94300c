#include "isoloss/conformance/judge/property.h"

#include "isoloss/conformance/generate/draw.h"

namespace isoloss::conformance {

bool Scenario::accepts(const Declaration& declaration, const Case& c) const {
  if (!covers(c)) return false;
  if (!has_empty_steps) return admits(declaration, c);
  Declaration widened = declaration;
  widened.empty_step = true;
  return admits(widened, c);
}

Drawn draw_from(const Scenario& scenario, const Declaration& declaration, uint64_t seed, int index) {
  Case c;
  const int choices = draw_with([&] { c = scenario.draw(declaration); }, seed, scenario.name, index);
  if (declaration.one_step) c.steps.erase(c.steps.begin(), c.steps.end() - 1);
  return {c, choices};
}

}  // namespace isoloss::conformance
