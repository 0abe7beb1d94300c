#include <fmt/format.h>

#include <cmath>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

Case draw_small(const Declaration& declaration, const Objective& objective = kCausalLm, int steps = 1) {
  Shape shape = draw_small_shape(declaration, steps);
  shape.objective = objective;
  return draw_case(declaration, shape);
}

Scenario returning(Returns form) {
  return of_feature(Feature::kOutputForms, {.name = std::string("outputs/") + name_of(form),
                                            .draw =
                                                [=](const Declaration& declaration) {
                                                  Case c = draw_small(declaration);
                                                  c.model.returns = form;
                                                  return c;
                                                },
                                            .covers = [=](const Case& c) { return c.model.returns == form; }});
}

const Scenario kAnyForm = of_feature(
    Feature::kOutputForms,
    {
        .name = "outputs/unchanged",
        .draw =
            [](const Declaration& declaration) {
              const std::vector forms{Returns::kTuple, Returns::kDict, Returns::kScalar};
              const int turn = in_turn(declaration.has(Feature::kTwoHeads) ? 4 : 3);
              return turn == 3 ? draw_small(declaration, kTwoHeads) : returning(forms[turn]).draw(declaration);
            },
        .covers = [](const Case& c) { return c.model.returns != Returns::kLogits || c.objective == kTwoHeads; },
    });

const Scenario kBothHeads = of_feature(
    Feature::kTwoHeads, {
                            .name = "outputs/two-heads",
                            .draw = [](const Declaration& declaration) { return draw_small(declaration, kTwoHeads); },
                            .covers = [](const Case& c) { return c.objective == kTwoHeads; },
                        });

const Scenario kUnusedOutput = of_feature(
    Feature::kUnusedOutput, {
                                .name = "outputs/unused-output",
                                .draw =
                                    [](const Declaration& declaration) {
                                      Case c = draw_small(declaration, kCausalLm, /*steps=*/2);
                                      c.model.value_head = true;
                                      return c;
                                    },
                                .covers = [](const Case& c) { return c.model.value_head && c.objective == kCausalLm; },
                            });

// In the first case, one rank uses the parameter at the start of a window, then at its end, and then none does. In the
// others one rank, or none, uses it in the first step, and any micro-batch may in the second.
const Scenario kUnusedParameter = of_feature(
    Feature::kUnusedParameter, {
                                   .name = "outputs/unused-parameter",
                                   .draw =
                                       [](const Declaration& declaration) {
                                         Case c = draw_small(declaration, kCausalLm, /*steps=*/is_first_case() ? 3 : 2);
                                         c.model.rare_parameter = true;
                                         const int user =
                                             !is_first_case() && one_in(4) ? -1 : between(0, c.world_size() - 1);
                                         const int turn = between(0, c.accumulation_steps - 1);
                                         place_special_token(c, [&](int step, int rank, int i) {
                                           if (is_first_case())
                                             return rank == user && i == step * (c.accumulation_steps - 1);
                                           return step == 0 ? rank == user && i == turn : one_in(4);
                                         });
                                         return c;
                                       },
                                   .covers = [](const Case& c) { return c.model.rare_parameter; },
                               });

const Scenario kScaleLoss = of_feature(
    Feature::kScaleLoss,
    {
        .name = "outputs/scale-loss",
        .draw =
            [](const Declaration& declaration) {
              Shape shape = draw_small_shape(declaration);
              shape.dtype = in_turn(declaration.dtypes);
              shape.objective = kCausalLm;
              return draw_case(declaration, shape);
            },
        .covers =
            [](const Case& c) { return c.objective == kCausalLm && !c.model.value_head && !c.model.rare_parameter; },
    });

Judgement judge_unchanged(const Trial& trial) {
  return judge_each_rank(trial, [](const Expected&, size_t, const StepTrace& got) -> Judgement {
    if (!got.texts.contains("received")) return failure("what forward gave was not reported", Aspect::kOutputs);
    if (got.texts.at("received") != got.text("returned")) {
      return failure(
          fmt::format("the model returned {}, but forward gave {}", got.text("returned"), got.texts.at("received")),
          Aspect::kOutputs);
    }
    Judgement sizes = each_close("the size of an output", got, "received", got.numbers("returned"), 0);
    sizes.aspect = Aspect::kOutputs;
    return sizes;
  });
}

Judgement judge_terms(const Trial& trial) {
  return judge_each_step(trial, [&](const Expected& want, size_t step) {
    const PerMicroBatch shares = right_shares(trial.c, trial.c.steps[step]);
    const std::vector<Term>& terms = terms_of(trial.c.objective);
    Judgement worst;
    for (size_t k = 0; k < terms.size(); ++k) {
      const double mean = weighted_sum({shares[k]}, {want.exact.loss_sums[k]}) / terms[k].weight;
      keep_worse(worst, each_close("the term '" + terms[k].name + "'", trial.observed.ranks.front()[step],
                                   "term/" + terms[k].name, {mean}, want.loss_tolerance / terms[k].weight));
    }
    return worst;
  });
}

// Shares add up over a window, and are averaged over ranks.
Judgement judge_scale_loss(const Trial& trial) {
  const PerMicroBatch shares = right_shares(trial.c, trial.c.steps.front());
  return judge_each_rank(trial, [&](const Expected& want, size_t rank, const StepTrace& got) {
    const size_t length = trial.c.steps.front()[rank].size();
    std::vector<double> scaled;
    for (size_t i = rank * length; i < (rank + 1) * length; ++i) {
      scaled.push_back(trial.c.world_size() * shares[0][i] * want.exact.loss_sums[0][i]);
    }
    const double tolerance = trial.c.world_size() * want.loss_tolerance;
    Judgement worst = each_close("the result of scale_loss", got, "scale_loss", scaled, tolerance);
    keep_worse(worst, each_close("the result of backward", got, "backward", scaled, tolerance));
    return worst;
  });
}

}  // namespace

// An engine must not take the model's output for one loss: the caller decides what the loss is.
Suite outputs_suite() {
  std::vector<Property> properties{
      {kAnyForm.name, "forward gives exactly what the model returns", kAnyForm, judge_unchanged}};
  for (const Returns form : {Returns::kScalar, Returns::kTuple, Returns::kDict}) {
    add_loss_and_update(properties, returning(form), std::string("the model returns a ") + name_of(form));
  }
  add_loss_and_update(properties, kBothHeads, "two heads have their own weights and counts");
  properties.push_back({"outputs/two-heads-terms", "each term's reported mean is right", kBothHeads, judge_terms});
  add_loss_and_update(properties, kUnusedOutput, "the loss leaves an output unused");
  add_loss_and_update(properties, kUnusedParameter, "a parameter gets no gradient on some ranks or all");
  properties.push_back(
      {kScaleLoss.name, "scale_loss and backward both give the micro-batch's share", kScaleLoss, judge_scale_loss});
  return {"outputs", "training does not depend on what the model returns", properties};
}

}  // namespace isoloss::conformance
