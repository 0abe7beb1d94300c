#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/judge/loss_trial.h"
#include "isoloss/conformance/oracle/oracle.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

using ShowProgress = std::function<void(const std::string& suite, const std::string& detail)>;

// What a run of one variant gets from the rest of the command.
struct Shared {
  Subject* twin = nullptr;         // the same variant in another worker, so that two suites can run at a time
  Explained* explained = nullptr;  // what earlier variants have shown; the run adds to it
};

// Draws cases, runs them on the subject and judges them. Gives one result for each selected property, with the
// subject's name left for the caller to fill in. After an interruption, only for those that were settled.
std::vector<reports::Result> check(Subject& subject, Oracle& oracle, const Settings& settings,
                                   const ShowProgress& show_progress = {}, const Shared& shared = {});

struct Counterexample {
  const Property* property;
  Case c;
};

// The same for cases that have failed before, with one result for each.
std::vector<reports::Result> replay(Subject& subject, Oracle& oracle, const Settings& settings,
                                    const std::vector<Counterexample>& counterexamples,
                                    const ShowProgress& show_progress = {});

// The same two for one property of a loss function.
reports::Result check_loss(LossFunction& function, const LossProperty& property, const Settings& settings);
reports::Result replay_loss(LossFunction& function, const LossProperty& property, const Settings& settings,
                            const LossCase& c);

}  // namespace isoloss::conformance
