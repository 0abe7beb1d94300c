#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"

// For the suites that try a feature which a subject has to declare.
namespace isoloss::conformance {

using Lacks = std::function<std::optional<std::string>(const Declaration&)>;

Lacks needs(std::vector<Feature> features);

std::optional<std::string> lacks_loss(const Declaration& declaration, const Objective& loss);

// For a scenario about uneven counts.
std::optional<std::string> lacks_uneven_counts(const Declaration& declaration);

// Two in the first case, if the subject can have as many.
int draw_world_size(const Declaration& declaration);

// The counts for a scenario that is not about them: mostly uneven, and always so in the first case. A subject that
// is known to average means gets equal counts, or that fault would hide the one that is sought.
Counts draw_usual_counts(const Declaration& declaration);

// A few ranks and micro-batches, with the usual counts. The first case has several of both.
Shape draw_small_shape(const Declaration& declaration, int steps = 1);

// A scenario with that feature, which it exercises.
Scenario of_feature(Feature feature, Scenario scenario);

// Gives the case whichever of momentum and a schedule the subject declares, so that its optimizer has state.
void add_optimizer_state(const Declaration& declaration, Case& c);

// Leaves the special token in just those micro-batches for which `chosen` holds, at a position that predicts a target.
void place_special_token(Case& c, const std::function<bool(int step, int rank, int index)>& chosen);

// Adds SCENARIO-loss and SCENARIO-update. `when` completes "the update is right when".
void add_loss_and_update(std::vector<Property>& properties, const Scenario& scenario, const std::string& when);

}  // namespace isoloss::conformance
