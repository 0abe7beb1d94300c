#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/property.h"

namespace isoloss::conformance {

// The property's judgement of a trial. One in which the subject raised, died or hung fails every property.
Judgement judge(const Property& property, const Trial& trial);

// The loss that rank 0 logged for each step is the unsplit loss.
Judgement judge_loss(const Trial& trial);

// Every rank's weights moved as the unsplit gradient says, in each step.
Judgement judge_update(const Trial& trial);

// After each step, all ranks hold the same weights.
Judgement judge_replicas(const Trial& trial);

// All weights that the subject reports are finite, however many steps it reports.
Judgement judge_finite(const Trial& trial);

// The update, and then the loss.
Judgement judge_update_and_loss(const Trial& trial);

// After each step, every rank's fp16 factor is the one that torch.amp.GradScaler would have.
Judgement judge_scale(const Trial& trial);

// For writing further judges. The first two fail a subject that reports too few or too many steps.
Judgement judge_each_step(const Trial& trial, const std::function<Judgement(const Expected&, size_t step)>& judge);
Judgement judge_each_rank(const Trial& trial,
                          const std::function<Judgement(const Expected&, size_t rank, const StepTrace&)>& judge);
Judgement each_close(const std::string& what, const StepTrace& observed, const std::string& value,
                     const std::vector<double>& want, double tolerance);
Judgement failure(std::string message, Aspect aspect = Aspect::kSteps);
void keep_worse(Judgement& worst, Judgement next);

}  // namespace isoloss::conformance
