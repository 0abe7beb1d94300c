#include "isoloss/conformance/suites/splits.h"

#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"

namespace isoloss::conformance {
namespace {

// Each edge but the last is tried alone, so that a known fault at one does not hide a new fault at another.
struct Edge {
  const char* name;
  const char* when;
  void (*aim)(Shape&, const Declaration&);
  bool (*covers)(const Case&);
  Lacks lacks = needs({});
};

std::optional<std::string> lacks_empty_micro_batches(const Declaration& declaration) {
  if (declaration.has_own_data) return "the samples are those of --data";
  if (declaration.reduction != Reduction::kTokenMean)
    return "an empty micro-batch has no mean, and the reduction is batch-mean";
  if (record_of(usual_objective(declaration)).needs_unbroken_samples)
    return "under this loss, every sample has a target";
  return lacks_uneven_counts(declaration);
}

bool is_one_full_step(const Case& c) { return c.steps.size() == 1 && !has_short_window(c); }
bool has_equal_counts(const Case& c) { return !has_uneven_counts(c) && !has_empty_micro_batch(c); }

void shorten(Shape& shape) {
  shape.short_window = true;
  shape.accumulation_steps = std::max(shape.accumulation_steps, is_first_case() ? 3 : 2);
}

// The first case has room for an empty micro-batch at each end of a window, and uneven ones between them.
void empty_some(Shape& shape) {
  shape.counts = Counts::kSomeEmpty;
  if (is_first_case()) shape.accumulation_steps = 4;
}

const Edge kEqual{
    .name = "equal-tokens",
    .when = "micro-batches have equal target counts",
    .aim = [](Shape&, const Declaration&) {},
    .covers = [](const Case& c) { return is_one_full_step(c) && has_equal_counts(c); },
};

const Edge kUneven{
    .name = "uneven-tokens",
    .when = "target counts differ",
    .aim = [](Shape& shape, const Declaration&) { shape.counts = Counts::kUneven; },
    .covers = [](const Case& c) { return is_one_full_step(c) && has_uneven_counts(c) && !has_empty_micro_batch(c); },
    .lacks = lacks_uneven_counts,
};

const Edge kEmpty{
    .name = "empty-batch",
    .when = "a micro-batch or a whole rank has no target",
    .aim = [](Shape& shape, const Declaration&) { empty_some(shape); },
    .covers = [](const Case& c) { return is_one_full_step(c) && has_empty_micro_batch(c); },
    .lacks = lacks_empty_micro_batches,
};

const Edge kShortWindow{
    .name = "short-window",
    .when = "the last window is short",
    .aim =
        [](Shape& shape, const Declaration&) {
          shorten(shape);
          shape.steps = !is_first_case() && one_in(4) ? 1 : 2;
        },
    .covers = [](const Case& c) { return has_short_window(c) && has_equal_counts(c); },
    .lacks = [](const Declaration& declaration) -> std::optional<std::string> {
      if (!declaration.short_windows) return "the subject declares that it has no short windows";
      return std::nullopt;
    },
};

const Edge kSeveralSteps{
    .name = "several-steps",
    .when = "several steps follow each other",
    .aim = [](Shape& shape, const Declaration&) { shape.steps = between(2, 3); },
    .covers = [](const Case& c) { return c.steps.size() > 1 && !has_short_window(c) && has_equal_counts(c); },
};

const Edge kAny{
    .name = "any-split",
    .when = "these edges are mixed",
    .aim =
        [](Shape& shape, const Declaration& declaration) {
          shape.steps = between(2, 3);
          shape.counts = Counts::kUneven;
          if (!lacks_empty_micro_batches(declaration) && (is_first_case() || one_in(2))) empty_some(shape);
          if (declaration.short_windows && (is_first_case() || one_in(2))) shorten(shape);
        },
    .covers = [](const Case&) { return true; },
};

Scenario scenario_of(const Axis& axis, const Edge& edge) {
  return {
      .name = axis.suite + "/" + edge.name,
      .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
        if (const auto reason = edge.lacks(declaration)) return reason;
        return axis.lacks(declaration);
      },
      .draw =
          [=](const Declaration& declaration) {
            Shape shape = axis.draw(declaration);
            edge.aim(shape, declaration);
            return draw_case(declaration, shape);
          },
      .covers = [=](const Case& c) { return axis.covers(c) && edge.covers(c); },
  };
}

// Without a loss scale, the fp16 gradient of one target among thousands underflows, and no update can be trusted.
std::optional<Dtype> dtype_for_many_targets(const Declaration& declaration) {
  for (const Dtype dtype : declaration.dtypes) {
    if (dtype != Dtype::kFp16 || steady_scaler(declaration, 1)) return dtype;
  }
  return std::nullopt;
}

// Some faults need a count that 16 bits cannot hold, or more positions than a chunk of the loss has.
Scenario many_targets(const Axis& axis) {
  return {.name = axis.suite + "/many-targets",
          .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
            if (declaration.one_step) return "the model is too large for thousands of targets";
            if (!dtype_for_many_targets(declaration))
              return "in fp16 without a loss scale, so many targets' gradients underflow";
            return axis.lacks(declaration);
          },
          .draw =
              [=](const Declaration& declaration) {
                const int world_size = std::min(2, axis.draw(declaration).world_size);
                return draw_case(declaration, {.world_size = world_size,
                                               .accumulation_steps = 2,
                                               .counts = Counts::kThousands,
                                               .dtype = dtype_for_many_targets(declaration)});
              },
          .covers = [=](const Case& c) { return axis.covers(c) && is_one_full_step(c) && !has_empty_micro_batch(c); },
          .effort = Effort::kSingle,
          .is_apart = true};
}

// An ordinary step follows, since NaN may lie in wait in a gradient or in the optimizer.
Scenario empty_step(const Axis& axis) {
  return {.name = axis.suite + "/empty-step",
          .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
            if (const auto reason = lacks_empty_micro_batches(declaration)) return reason;
            return axis.lacks(declaration);
          },
          .draw =
              [=](const Declaration& declaration) {
                Shape shape = axis.draw(declaration);
                shape.targets = 0;
                Case c = draw_case(declaration, shape);
                shape.targets.reset();
                shape.rows = std::ssize(c.steps[0][0][0]);
                if (!declaration.one_step) c.steps.push_back(draw_case(declaration, shape).steps.front());
                return c;
              },
          .covers = [=](const Case& c) { return axis.covers(c) && has_empty_step(c); },
          .effort = Effort::kSingle,
          .is_apart = true,
          .has_empty_steps = true};
}

void add_empty_step(std::vector<Property>& properties, const Axis& axis) {
  Scenario scenario = empty_step(axis);
  properties.push_back(
      {scenario.name + "-finite", "a step without any target leaves the weights finite", scenario, judge_finite});
  scenario.lacks = [lacks = scenario.lacks](const Declaration& declaration) -> std::optional<std::string> {
    return declaration.empty_step ? lacks(declaration) : "the subject does not declare empty_step";
  };
  properties.push_back({scenario.name + "-idle", "such a step logs 0 and leaves the weights alone, as declared",
                        scenario, judge_update_and_loss});
}

}  // namespace

std::vector<Property> split_properties(const Axis& axis) {
  std::vector<Property> properties;
  for (const Edge& edge : {kEqual, kUneven, kEmpty, kShortWindow, kSeveralSteps, kAny}) {
    add_loss_and_update(properties, scenario_of(axis, edge), edge.when);
  }
  add_loss_and_update(properties, many_targets(axis), "a step has thousands of targets");
  add_empty_step(properties, axis);
  return properties;
}

Scenario any_split(const Axis& axis) { return scenario_of(axis, kAny); }

}  // namespace isoloss::conformance
