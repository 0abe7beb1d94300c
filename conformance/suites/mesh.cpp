#include <algorithm>

#include "isoloss/conformance/case/slices.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/suites/features.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {
namespace {

using Reason = std::optional<std::string>;

Reason lacks_axis(const Declaration& declaration, const std::string& axis) {
  if ((axis == "tensor" ? declaration.tensor : declaration.context) < 2) return declaration.why_not(axis, "the axis");
  if (declaration.max_world < 2) return "the world size is limited to 1";
  if (declaration.has_own_data) return "the samples are those of --data";
  if (!declaration.has(Dtype::kFp32)) return declaration.why_not("fp32", "the dtype");
  return lacks_loss(declaration, kCausalLm);
}

Reason lacks_tensor(const Declaration& declaration) { return lacks_axis(declaration, "tensor"); }
Reason lacks_context(const Declaration& declaration) { return lacks_axis(declaration, "context"); }
Reason lacks_both(const Declaration& d) { return lacks_context(d) ? lacks_tensor(d) : std::nullopt; }

bool has_axis(const Case& c) { return c.tensor > 1 || c.context > 1; }
bool has_even_vocabulary(const Case& c) { return c.model.vocab_size % c.tensor == 0; }

Case draw_on(Declaration declaration, const Mesh& mesh, Shape shape) {
  declaration.uniform_shapes = declaration.uniform_shapes || mesh.stages > 1;
  shape.world_size = mesh.replicas;
  shape.dtype = Dtype::kFp32;
  shape.objective = kCausalLm;
  Case c = draw_case(declaration, shape);
  c.tensor = mesh.tensor;
  c.context = mesh.context;
  c.model.heads = std::max(c.model.heads, c.tensor);
  c.model.vocab_size = kEvenVocabulary;
  if (mesh.stages > 1) {
    c.model.tied = c.model.tied && declaration.has(Feature::kTiedStages);
    c.model.layers = mesh.stages * declaration.chunks;
    c.pipeline = {.cuts = {declaration.chunks},
                  .schedule = declaration.schedules.at(case_index() % declaration.schedules.size())};
  }
  return c;
}

// The axis alone, with equal counts in all micro-batches. Attention heads come in twos and fours.
Case draw_tensor(const Declaration& declaration) {
  const int most = std::min(declaration.tensor, declaration.max_world);
  return draw_on(declaration, {.tensor = most >= 4 && growing(0, 1) == 1 ? 4 : 2}, {.accumulation_steps = 2});
}

Case draw_context(const Declaration& declaration, Blocks layout) {
  const Mesh mesh{.context = growing(2, std::min(declaration.context, declaration.max_world))};
  Case c = draw_on(declaration, mesh, {.accumulation_steps = 2, .rows = between(1, 2)});
  lay_out_blocks(c, layout);
  return c;
}

// Each way to give two ranks to as many axes as the world has room for, if the tensor or the context axis is one.
std::vector<Mesh> fullest_meshes(const Declaration& declaration) {
  const Mesh most{declaration.stages > 1 ? 2 : 1, 2, lacks_context(declaration) ? 1 : 2,
                  lacks_tensor(declaration) ? 1 : 2};
  std::vector<Mesh> meshes;
  for (int bits = 15; bits > 0; --bits) {
    const auto size = [&](int bit, int limit) { return (bits >> bit) % 2 == 1 ? limit : 1; };
    const Mesh mesh{size(0, most.stages), size(1, most.replicas), size(2, most.context), size(3, most.tensor)};
    const bool is_full = mesh.size() == most.size() || 2 * mesh.size() > declaration.max_world;
    if (is_full && mesh.size() <= declaration.max_world && mesh.tensor * mesh.context > 1 &&
        std::ranges::count(meshes, mesh) == 0)
      meshes.push_back(mesh);
  }
  return meshes;
}

Case draw_combined(const Declaration& declaration) {
  const Counts counts = declaration.averages_means ? Counts::kEqual : Counts::kUneven;
  return draw_on(declaration, in_turn(fullest_meshes(declaration)),
                 {.accumulation_steps = 3, .steps = 2, .counts = counts});
}

const Scenario kTensor{
    .name = "mesh/tensor",
    .lacks = lacks_tensor,
    .draw = draw_tensor,
    .covers = [](const Case& c) { return c.tensor > 1 && c.tensor == c.world_size() && has_even_vocabulary(c); },
    .effort = Effort::kHalf,
    .is_apart = true,
};

const Scenario kUnevenVocabulary{
    .name = "mesh/uneven-vocabulary",
    .lacks = lacks_tensor,
    .draw =
        [](const Declaration& declaration) {
          Case c = draw_tensor(declaration);
          c.model.vocab_size = Model().vocab_size;
          return c;
        },
    .covers = [](const Case& c) { return !has_even_vocabulary(c); },
    .effort = Effort::kHalf,
    .is_apart = true,
};

// Each edge of a slice is tried alone, so that a known fault at one does not hide a new fault at another.
Scenario sliced(const char* name, Blocks layout) {
  const auto layout_of = [](const Case& c) -> std::optional<Blocks> {
    if (has_target_at_edge(c)) return has_uneven_blocks(c) ? std::nullopt : std::optional(Blocks::kEdges);
    return !has_uneven_blocks(c) ? Blocks::kEven : has_empty_block(c) ? Blocks::kSomeEmpty : Blocks::kUneven;
  };
  return {.name = name,
          .lacks = [=](const Declaration& declaration) -> Reason {
            const bool is_uneven = layout == Blocks::kUneven || layout == Blocks::kSomeEmpty;
            if (const Reason reason = lacks_context(declaration)) return reason;
            return is_uneven ? lacks_uneven_counts(declaration) : std::nullopt;
          },
          .draw = [=](const Declaration& declaration) { return draw_context(declaration, layout); },
          .covers = [=](const Case& c) { return c.context > 1 && layout_of(c) == layout; },
          .effort = Effort::kHalf,
          .is_apart = true};
}

const Scenario kCombined{.name = "mesh/combined",
                         .lacks = lacks_both,
                         .draw = draw_combined,
                         .covers = has_axis,
                         .effort = Effort::kHalf,
                         .is_apart = true};

const Scenario kClipping{
    .name = "mesh/clipping",
    .lacks = [](const Declaration& d) { return lacks_both(d) ? lacks_both(d) : needs({Feature::kClipping})(d); },
    .draw =
        [](const Declaration& declaration) {
          Case c = draw_on(declaration, in_turn(fullest_meshes(declaration)), {.accumulation_steps = 2, .rows = 2});
          if (c.context > 1) lay_out_blocks(c, Blocks::kEven);
          c.max_grad_norm = 0.5;
          return c;
        },
    .covers = [](const Case& c) { return has_axis(c) && c.max_grad_norm; },
    .effort = Effort::kHalf,
    .is_apart = true,
};

}  // namespace

// Splitting the weights or the sequences over ranks must change neither the loss nor the update.
Suite mesh_suite() {
  std::vector<Property> properties;
  const auto add = [&](const Scenario& scenario, const char* claim) {
    properties.push_back({scenario.name, claim, scenario, judge_update_and_loss});
  };
  add_loss_and_update(properties, kTensor, "the weights are split over tensor ranks");
  add(kUnevenVocabulary, "a vocabulary that the tensor ranks cannot share evenly works");
  add_loss_and_update(properties, sliced("mesh/context", Blocks::kEven), "sequences are split over context ranks");
  add_loss_and_update(properties, sliced("mesh/uneven-slices", Blocks::kUneven), "slices have uneven target counts");
  add_loss_and_update(properties, sliced("mesh/empty-slice", Blocks::kSomeEmpty), "a slice has no target");
  add(sliced("mesh/slice-edge", Blocks::kEdges), "the first label of a slice is still predicted");
  add_loss_and_update(properties, kCombined, "these axes are combined with each other, replicas and stages");
  properties.push_back(
      {"mesh/copies-agree", "a weight that several ranks hold whole stays equal on them", kCombined, judge_replicas});
  properties.push_back(
      {kClipping.name, "the clipping norm counts each shard and each copy once", kClipping, judge_update});
  return {"mesh", "loss and update do not depend on tensor or context parallelism", properties};
}

}  // namespace isoloss::conformance
