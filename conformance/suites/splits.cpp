#include "isoloss/conformance/suites/splits.h"

#include <algorithm>

#include "isoloss/conformance/draw.h"
#include "isoloss/conformance/suites/features.h"

namespace isoloss::conformance {
namespace {

// Each edge but the last is tried alone, so that a known fault at one does not hide a new fault at another.
struct Edge {
  const char* name;
  const char* when;
  void (*aim)(Shape&, const Declaration&);
  bool (*covers)(const Case&);
  bool needs_token_mean = false;
};

bool is_one_full_step(const Case& c) { return c.steps.size() == 1 && !has_short_window(c); }
bool has_equal_counts(const Case& c) { return !has_uneven_counts(c) && !has_empty_micro_batch(c); }

void shorten(Shape& shape) {
  shape.short_window = true;
  shape.accumulation_steps = std::max(shape.accumulation_steps, 2);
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
};

const Edge kEmpty{
    .name = "empty-batch",
    .when = "a micro-batch or a whole rank has no target",
    .aim = [](Shape& shape, const Declaration&) { shape.counts = Counts::kSomeEmpty; },
    .covers = [](const Case& c) { return is_one_full_step(c) && has_empty_micro_batch(c); },
    .needs_token_mean = true,
};

const Edge kShortWindow{
    .name = "short-window",
    .when = "the last window is short",
    .aim =
        [](Shape& shape, const Declaration&) {
          shorten(shape);
          shape.steps = one_in(4) ? 1 : 2;
        },
    .covers = [](const Case& c) { return has_short_window(c) && has_equal_counts(c); },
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
          if (one_in(2)) shorten(shape);
          shape.steps = between(2, 3);
          const bool may_be_empty = declaration.reduction == Reduction::kTokenMean;
          shape.counts = may_be_empty && one_in(2) ? Counts::kSomeEmpty : Counts::kUneven;
        },
    .covers = [](const Case&) { return true; },
};

Scenario scenario_of(const Axis& axis, const Edge& edge) {
  return {
      .name = axis.suite + "/" + edge.name,
      .lacks = [=](const Declaration& declaration) -> std::optional<std::string> {
        if (edge.needs_token_mean && declaration.reduction != Reduction::kTokenMean) {
          return "an empty micro-batch has no mean, and the reduction is batch-mean";
        }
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

}  // namespace

std::vector<Property> split_properties(const Axis& axis) {
  std::vector<Property> properties;
  for (const Edge& edge : {kEqual, kUneven, kEmpty, kShortWindow, kSeveralSteps, kAny}) {
    add_loss_and_update(properties, scenario_of(axis, edge), edge.when);
  }
  return properties;
}

Scenario any_split(const Axis& axis) { return scenario_of(axis, kAny); }

}  // namespace isoloss::conformance
