#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

constexpr int kMostReplicas = 2;

Lacks needs_stages(int least, Lacks more = needs({})) {
  return [least, more = std::move(more)](const Declaration& declaration) -> std::optional<std::string> {
    if (declaration.stages == 0)
      return declaration.lacks.contains("pipeline") ? declaration.lacks.at("pipeline")
                                                    : "the subject declares no stages";
    if (!declaration.has(Dtype::kFp32)) return declaration.why_not("fp32", "the dtype");
    if (std::min(declaration.stages, declaration.max_world) < least) return fmt::format("this needs {} stages", least);
    return more(declaration);
  };
}

// Left padding before a target, so that the mask matters in every micro-batch.
void pad_on_the_left(MicroBatch& micro_batch) {
  Sample& sample = *std::ranges::max_element(micro_batch, {}, &Sample::targets);
  sample.labels.front() = kNoTarget;
  sample.input_ids.insert(sample.input_ids.begin(), kPadToken);
  sample.labels.insert(sample.labels.begin(), kNoTarget);
  sample.attention_mask.insert(sample.attention_mask.begin(), 0);
}

struct Form {
  int least_stages = 2;
  bool is_about_replicas = false;  // so the first case has several
  bool uniform_shapes = true;
};

Case draw_pipeline(Declaration declaration, const Form& form) {
  const auto [least_stages, is_about_replicas, uniform_shapes] = form;
  const int stages = growing(least_stages, std::min(declaration.stages, declaration.max_world));
  const Schedule schedule = in_turn(declaration.schedules);
  const int most_replicas = std::min(kMostReplicas, declaration.max_world / stages);
  const int replicas = !is_first_case() ? between(1, most_replicas) : is_about_replicas ? most_replicas : 1;
  // Some frameworks decline fewer micro-batches than stages, so a scenario's first case has enough.
  int length = !is_first_case() && one_in(4) ? between(1, stages) : between(std::max(3, stages), stages + 3);
  if (declaration.chunks > 1 && is_first_case()) length = declaration.chunks * stages;
  declaration.uniform_shapes = uniform_shapes;
  Case c = draw_case(declaration, {.world_size = replicas,
                                   .accumulation_steps = length,
                                   .steps = uniform_shapes && !is_first_case() ? between(1, 2) : 2,
                                   .counts = draw_usual_counts(declaration),
                                   .dtype = Dtype::kFp32,
                                   .objective = kCausalLm});
  c.model.tied = false;
  c.model.layers = declaration.chunks > 1 ? declaration.chunks * stages : std::max(2, stages - 1);
  if (declaration.padding == Padding::kAny) for_each_micro_batch(c, pad_on_the_left);
  // The first and the last stage may do without a layer; those between have at least one.
  c.pipeline = {.schedule = schedule};
  for (int cut = 0; cut <= c.model.layers; ++cut) c.pipeline->cuts.push_back(cut);
  while (c.stages() > stages) c.pipeline->cuts.erase(c.pipeline->cuts.begin() + between(0, c.stages() - 2));
  return c;
}

// Whether the case has nothing but a split. Every other scenario is that and one thing more.
bool is_plain(const Case& c) {
  const Pipeline plain{.cuts = c.pipeline->cuts, .schedule = c.pipeline->schedule};
  return c.pipeline == plain && c.uniform_shapes && !c.model.tied && !c.model.skip && !c.max_grad_norm;
}

const Scenario kSplit{
    .name = "pipeline/split",
    .lacks = needs_stages(1),
    .draw =
        [](const Declaration& declaration) {
          const int least = std::min({declaration.stages, declaration.max_world, is_first_case() ? 2 : between(1, 2)});
          return draw_pipeline(declaration, {.least_stages = least, .is_about_replicas = true});
        },
    .covers = is_plain};

// A schedule may spare the last micro-batch, whose backward follows its forward at once.
Judgement judge_recomputed(const Trial& trial) {
  Judgement worst = judge_update_and_loss(trial);
  keep_worse(worst, judge_each_rank(trial, [&](const Expected&, size_t, const StepTrace& got) {
               const auto forwards = std::ssize(got.numbers("forwards"));
               if (forwards >= (2 * trial.c.accumulation_steps) - 1) return Judgement{};
               return failure(fmt::format("a stage ran {} forwards for {} micro-batches, so it did not recompute them",
                                          forwards, trial.c.accumulation_steps),
                              Aspect::kForwards);
             }));
  return worst;
}

Judgement judge_ending(const Trial& trial) {
  const bool waits = trial.observed.status == Trace::Status::kHung || trial.observed.stranded;
  return waits ? failure(trial.observed.message) : Judgement{};
}

struct Twist {
  std::string name;
  std::string claim;
  std::function<void(Case&)> apply;
  std::function<bool(const Case&)> covers;
  Lacks lacks = needs_stages(2);
  int least_stages = 2;
  std::function<Judgement(const Trial&)> judge = judge_update_and_loss;
  std::optional<Feature> feature;  // that it needs and exercises
};

Twist needing(Feature feature, Twist twist) {
  twist.lacks = needs_stages(2, needs({feature}));
  twist.feature = feature;
  return twist;
}

Property property_of(const Twist& twist) {
  Scenario scenario{.name = "pipeline/" + twist.name,
                    .lacks = twist.lacks,
                    .draw =
                        [=](const Declaration& declaration) {
                          Case c = draw_pipeline(declaration,
                                                 {twist.least_stages, /*is_about_replicas=*/twist.feature.has_value()});
                          twist.apply(c);
                          return c;
                        },
                    .covers = [=](const Case& c) { return c.stages() >= twist.least_stages && twist.covers(c); },
                    .effort = Effort::kHalf};
  if (twist.feature) scenario.exercises = {name_of(*twist.feature)};
  return {scenario.name, twist.claim, scenario, twist.judge};
}

// Only a layer reads the mask. And a value that rescales the hidden state would go unnoticed if the last norm came
// next.
void keep_a_layer_after_the_first_cut(Case& c) {
  c.pipeline->cuts.front() = std::min(c.pipeline->cuts.front(), c.model.layers - 1);
}

Twist supplied(const std::string& input, Supply Pipeline::* place, Supply supply) {
  return {fmt::format("{}-at-{}", input, supply == Supply::kEverywhere ? "all" : name_of(supply)),
          fmt::format("each reader gets its own micro-batch's {} when they are supplied there",
                      input == "mask" ? "masks" : input),
          [=](Case& c) {
            (*c.pipeline).*place = supply;
            keep_a_layer_after_the_first_cut(c);
          },
          [=](const Case& c) { return (*c.pipeline).*place == supply; },
          needs_stages(2, [=](const Declaration& declaration) -> std::optional<std::string> {
            if (input == "mask" && declaration.padding == Padding::kRight) return "no mask matters with right padding";
            return std::nullopt;
          })};
}

Twist carrying(Cargo cargo) {
  return {fmt::format("{}-value", name_of(cargo)), "such a value crosses each boundary intact",
          [=](Case& c) {
            c.pipeline->cargo = cargo;
            keep_a_layer_after_the_first_cut(c);
          },
          [=](const Case& c) { return c.pipeline->cargo == cargo && !c.pipeline->class_name; }};
}

// DeepSpeed treats the first two names specially, and Megatron's forks use the third.
Twist renamed(const std::string& name, Cargo cargo) {
  return {name,
          fmt::format("renaming classes changes nothing, with the {} value last at each boundary", name_of(cargo)),
          [=](Case& c) {
            c.pipeline->cargo = cargo;
            keep_a_layer_after_the_first_cut(c);
            c.pipeline->class_name =
                in_turn<std::string>({"GPT2ModelPipe", "ParallelTransformerLayerPipe", "GPTModelPipe", "Anything"});
          },
          [=](const Case& c) { return c.pipeline->class_name && c.pipeline->cargo == cargo; }};
}

std::vector<Twist> twists() {
  std::vector<Twist> twists;
  for (const Supply supply : {Supply::kFirst, Supply::kReaders, Supply::kEverywhere}) {
    twists.push_back(supplied("labels", &Pipeline::labels_at, supply));
    twists.push_back(supplied("mask", &Pipeline::mask_at, supply));
  }
  std::ranges::transform(all<Cargo>(), std::back_inserter(twists), carrying);
  twists.push_back(renamed("class-names", Cargo::kInteger));
  twists.push_back(renamed("class-names-float", Cargo::kGradient));
  twists.push_back({"skip-connection", "a value skips from the first stage to the last",
                    [](Case& c) { c.model.skip = true; }, [](const Case& c) { return c.model.skip; }, needs_stages(3),
                    3});
  twists.push_back(needing(Feature::kTiedStages,
                           {"tied-weights", "weights tied across stages get the sum of their gradients",
                            [](Case& c) { c.model.tied = true; }, [](const Case& c) { return c.model.tied; }}));
  twists.push_back(needing(
      Feature::kClipping, {"clipping", "clipping uses the norm over all stages", [](Case& c) { c.max_grad_norm = 0.5; },
                           [](const Case& c) { return c.max_grad_norm.has_value(); }}));
  twists.push_back(
      needing(Feature::kCheckpointing, {.name = "checkpointing",
                                        .claim = "activation checkpointing recomputes, and gives the same gradients",
                                        .apply = [](Case& c) { c.pipeline->checkpoint = true; },
                                        .covers = [](const Case& c) { return c.pipeline->checkpoint; },
                                        .judge = judge_recomputed}));
  return twists;
}

const Scenario kChangingShapes{
    .name = "pipeline/changing-shapes",
    .lacks = needs_stages(2,
                          [](const Declaration& declaration) -> std::optional<std::string> {
                            if (declaration.uniform_shapes) return "the subject declares uniform shapes";
                            return std::nullopt;
                          }),
    .draw = [](const Declaration& declaration) { return draw_pipeline(declaration, {.uniform_shapes = false}); },
    .covers = [](const Case& c) { return c.stages() > 1 && !c.uniform_shapes; },
};

}  // namespace

// Every value reaches each stage that reads it, with its own micro-batch. A mistake raises; it never hangs.
Suite pipeline_suite() {
  std::vector<Property> properties;
  add_loss_and_update(properties, kSplit, "stage count, cut points, schedule and micro-batch count vary");
  std::ranges::transform(twists(), std::back_inserter(properties), property_of);
  properties.push_back({kChangingShapes.name, "shapes may change between micro-batches and steps", kChangingShapes,
                        judge_update_and_loss});
  Scenario everything = kSplit;
  everything.covers = [](const Case&) { return true; };
  properties.push_back({"pipeline/ends", "every case ends or is refused, and leaves no rank waiting", everything,
                        judge_ending,
                        /*judges_failures=*/true});
  return {"pipeline", "every value reaches its stage, and nothing hangs", properties};
}

}  // namespace isoloss::conformance
