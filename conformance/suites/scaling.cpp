#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

// No factor here is large enough for a true fp16 overflow, so the injected ones are the only ones.
Case draw_scaled(const Declaration& declaration, int steps, Scaler scaler) {
  Shape shape = draw_small_shape(declaration, steps);
  shape.dtype = Dtype::kFp16;
  Case c = draw_case(declaration, shape);
  c.scaler = scaler;
  return c;
}

bool has_overflow(const Case& c) {
  return std::ranges::any_of(c.steps, [&](const Step& step) { return overflows(c, step); });
}

bool is_dynamic(const Case& c) { return c.scaler && c.scaler->is_dynamic(); }

const Scenario kFactor{
    .name = "scaling/factor",
    .lacks =
        [](const Declaration& declaration) {
          return declaration.has(Feature::kDynamicScale) ? std::nullopt : needs({Feature::kStaticScale})(declaration);
        },
    .draw =
        [](const Declaration& declaration) {
          return draw_scaled(declaration, is_first_case() ? 2 : between(1, 2),
                             steady_scaler(declaration, 1U << growing(1, 9)).value());
        },
    .covers = [](const Case& c) { return c.scaler && !has_overflow(c) && !c.max_grad_norm; },
    .exercises = {name_of(Feature::kStaticScale)},
};

// One micro-batch of one rank overflows, and a later step shows what that did to the optimizer and the schedule.
const Scenario kOverflow = of_feature(
    Feature::kDynamicScale,
    {
        .name = "scaling/overflow",
        .draw =
            [](const Declaration& declaration) {
              // First the overflow breaks a run of clean steps, and then the factor grows again after one.
              const int bad_step = 1 - in_turn(2);
              Case c = draw_scaled(declaration, 3,
                                   {.initial = 128, .growth_interval = case_index() < 2 ? 2 : between(2, 3)});
              add_optimizer_state(declaration, c);
              c.model.overflows = true;
              const int bad_rank = between(0, c.world_size() - 1);
              const int bad_index = between(0, c.accumulation_steps - 1);
              place_special_token(
                  c, [&](int step, int rank, int i) { return step == bad_step && rank == bad_rank && i == bad_index; });
              return c;
            },
        .covers = has_overflow,
    });

const Scenario kGrowth = of_feature(
    Feature::kDynamicScale,
    {
        .name = "scaling/growth",
        .draw = [](const Declaration& declaration) { return draw_scaled(declaration, 3, {32, 3 - in_turn(3)}); },
        .covers =
            [](const Case& c) {
              return is_dynamic(c) && !has_overflow(c) && c.scaler->growth_interval <= std::ssize(c.steps);
            },
    });

const Scenario kClipped = of_feature(
    Feature::kClipping, {
                            .name = "scaling/clipped",
                            .draw =
                                [](const Declaration& declaration) {
                                  Shape shape = draw_small_shape(declaration);
                                  shape.dtype = in_turn(declaration.dtypes);
                                  Case c = draw_case(declaration, shape);
                                  // The first limit is below nearly every gradient's norm, and the second above it
                                  // unless it is still scaled. Each dtype's first case has the first, so that no seed
                                  // leaves clipping itself untried.
                                  const bool is_loose =
                                      case_index() % kSizeCycle >= std::ssize(declaration.dtypes) && one_in(3);
                                  c.max_grad_norm = (c.model.table ? 1 : 8) * (is_loose ? 4 : 0.0625);
                                  return c;
                                },
                            .covers = [](const Case& c) { return c.max_grad_norm.has_value(); },
                        });

}  // namespace

// The fp16 factor is the scaler's own business: it shows neither in the loss nor in the update.
Suite scaling_suite() {
  std::vector<Property> properties;
  add_loss_and_update(properties, kFactor, "the loss is multiplied by an fp16 factor");
  properties.insert(
      properties.end(),
      {{"scaling/overflow-skips", "an overflow on one rank leaves weights, optimizer and schedule alone on all",
        kOverflow, judge_update},
       {"scaling/back-off", "the factor halves on every rank after an overflow", kOverflow, judge_scale},
       {"scaling/growth", "the factor doubles after its interval of clean steps", kGrowth, judge_scale},
       {"scaling/clipped-update", "clipping uses the unscaled norm of the whole gradient", kClipped, judge_update}});
  return {"scaling", "fp16 loss scaling and clipping leave no trace of the factor", properties};
}

}  // namespace isoloss::conformance
