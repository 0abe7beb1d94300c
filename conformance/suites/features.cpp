#include "isoloss/conformance/suites/features.h"

#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {
namespace {

void set_token(Sample& sample, int position, int token) {
  sample.input_ids[position] = token;
  if (sample.labels[position] != kNoTarget) sample.labels[position] = token;
}

void place(MicroBatch& micro_batch, int token, bool wanted) {
  for (Sample& sample : micro_batch) {
    for (int t = 0; t < sample.length(); ++t) {
      if (wanted && t + 1 < sample.length() && sample.labels[t + 1] != kNoTarget) {
        set_token(sample, t, token);
        wanted = false;
      } else if (sample.input_ids[t] == token) {
        set_token(sample, t, token - 1);
      }
    }
  }
}

}  // namespace

Lacks needs(std::vector<Feature> features) {
  return [features = std::move(features)](const Declaration& declaration) -> std::optional<std::string> {
    for (const Feature feature : features) {
      if (!declaration.has(feature)) return declaration.why_not(name_of(feature), "the feature");
    }
    return std::nullopt;
  };
}

std::optional<std::string> lacks_loss(const Declaration& declaration, const Objective& loss) {
  if (declaration.has(loss)) return std::nullopt;
  return declaration.why_not(loss, "the loss");
}

std::optional<std::string> lacks_uneven_counts(const Declaration& declaration) {
  if (declaration.equal_counts) return "the subject declares equal counts";
  return std::nullopt;
}

int draw_world_size(const Declaration& declaration) {
  return is_first_case() ? std::min(2, declaration.max_world) : growing(1, declaration.max_world);
}

Counts draw_usual_counts(const Declaration& declaration) {
  return declaration.averages_means || (!is_first_case() && one_in(3)) ? Counts::kEqual : Counts::kUneven;
}

Shape draw_small_shape(const Declaration& declaration, int steps) {
  return {.world_size = draw_world_size(declaration),
          .accumulation_steps = between(2, 3),
          .steps = steps,
          .counts = draw_usual_counts(declaration)};
}

Scenario of_feature(Feature feature, Scenario scenario) {
  scenario.lacks = needs({feature});
  scenario.exercises = {name_of(feature)};
  return scenario;
}

void add_optimizer_state(const Declaration& declaration, Case& c) {
  if (declaration.has(Feature::kMomentum)) c.momentum = 0.5;
  if (declaration.has(Feature::kSchedule)) c.lr_decay = 0.5;
}

void place_special_token(Case& c, const std::function<bool(int step, int rank, int index)>& chosen) {
  for (int step = 0; step < std::ssize(c.steps); ++step) {
    for (int rank = 0; rank < c.world_size(); ++rank) {
      Window& window = c.steps[step][rank];
      for (int i = 0; i < std::ssize(window); ++i) place(window[i], c.model.special_token(), chosen(step, rank, i));
    }
  }
}

void add_loss_and_update(std::vector<Property>& properties, const Scenario& scenario, const std::string& when) {
  properties.push_back({scenario.name + "-loss", "the reported loss is right when " + when, scenario, judge_loss});
  properties.push_back({scenario.name + "-update", "the update is right when " + when, scenario, judge_update});
}

}  // namespace isoloss::conformance
