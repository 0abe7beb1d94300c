#include "isoloss/subjects/engine_rank.h"

#include <torch/optim/sgd.h>

#include "isoloss/engine/engine.h"
#include "isoloss/subjects/case_model.h"

namespace isoloss::subjects {

std::vector<conformance::StepObservation> run_engine_rank(const conformance::Case& c,
                                                          const conformance::Weights& initial,
                                                          const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const CaseModel model(c.model, initial);
  torch::optim::SGD optimizer(model.parameters(), c.lr);
  engine::Engine engine(optimizer, {.group = group});

  std::vector<conformance::StepObservation> observed;
  for (const conformance::Step& step : c.steps) {
    std::vector<Batch> batches;
    std::vector<int64_t> counts;
    for (const conformance::MicroBatch& samples : step.at(group->getRank())) {
      batches.push_back(collate(samples));
      counts.push_back(engine::causal_lm_targets(batches.back().labels));
    }
    engine.begin_step(c.reduction == conformance::Reduction::kTokenMean
                          ? engine::Window::token_mean(counts)
                          : engine::Window::batch_mean(std::ssize(batches)));
    for (const Batch& batch : batches) engine.backward(engine::causal_lm_loss(model.logits(batch), batch.labels));
    const double loss = engine.step().loss;
    observed.push_back({loss, model.weights()});
  }
  return observed;
}

}  // namespace isoloss::subjects
