#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/judgement.h"
#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// How many of the usual number of cases a scenario needs.
enum class Effort : uint8_t {
  kFull,
  kHalf,    // it varies one thing that any of its cases shows
  kSingle,  // its cases are large, or all alike
};

// A kind of case. The declaration that its functions get has the user's limits applied.
struct Scenario {
  std::string name;
  // Why a subject cannot be given such cases, if so.
  std::function<std::optional<std::string>(const Declaration&)> lacks;
  // Draws one, with the functions of draw.h.
  std::function<Case(const Declaration&)> draw;
  // Whether a case is of this kind, whichever scenario of the suite drew it.
  std::function<bool(const Case&)> covers;
  Effort effort = Effort::kFull;
  // The declared features or losses that it is there to exercise.
  std::vector<std::string> exercises;
  // It exchanges no cases with other scenarios, so `covers` only says how far one may shrink.
  bool is_apart = false;
  // Its cases have a step without a target, which no other scenario gives a subject unasked.
  bool has_empty_steps = false;
  // Their last micro-batch is short, which no other scenario gives a subject that needs uniform rows.
  bool has_short_batches = false;

  // Whether the case is of this kind, and the subject may be given it.
  bool accepts(const Declaration& declaration, const Case& c) const;
};

// A scenario's case as the subject gets it.
struct Drawn {
  Case c;
  int choices;  // how many cases it takes to try all that the scenario chooses in turn
};
Drawn draw_from(const Scenario& scenario, const Declaration& declaration, uint64_t seed, int index);

// What must hold for every case of a scenario.
struct Property {
  std::string name;  // suite/name
  std::string claim;
  Scenario scenario;
  std::function<Judgement(const Trial&)> judge;
  // Otherwise a subject that raises, dies or hangs fails without a call of `judge`.
  bool judges_failures = false;
};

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
