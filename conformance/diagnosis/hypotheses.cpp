#include "isoloss/conformance/diagnosis/hypotheses.h"

#include <algorithm>

#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {

bool updates_are(const Trial& trial, const std::function<Weights(size_t step)>& predicted) {
  for (size_t step = 0; step < trial.expected.size(); ++step) {
    const Weights update = predicted(step);
    for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) {
      if (trial.observed.ranks[rank].size() <= step) return false;
      if (!(distance(observed_update(trial, step, rank), update) <= update_tolerance(trial, step, norm(update))))
        return false;
    }
  }
  return !trial.expected.empty();
}

void join_micro_batches(Case& c) {
  for (Step& step : c.steps) {
    for (Window& window : step) window = {samples_in_order({window})};
  }
  c.accumulation_steps = 1;
}

int stage_of(const Case& c, const std::string& parameter) {
  const std::string layers = "model.layers.";
  if (!c.pipeline || parameter == "model.embed_tokens.weight") return 0;
  if (!parameter.starts_with(layers)) return c.stages() - 1;
  const int layer = std::stoi(parameter.substr(layers.size()));
  return static_cast<int>(std::ranges::count_if(c.pipeline->cuts, [&](int cut) { return cut <= layer; }));
}

}  // namespace isoloss::conformance
