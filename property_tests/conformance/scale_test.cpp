#include <gtest/gtest.h>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/subjects/in_process_engine.h"

namespace isoloss::conformance {
namespace {

void expect_conforms(const Shape& shape, int stages = 1) {
  const LoadedSubject engine = subjects::load_in_process_engine();
  Subject& subject = *engine.variants.front();
  Declaration declaration = subject.declaration();
  declaration.uniform_shapes = stages > 1;
  Case c = generate([&] { return draw_case(declaration, shape); }, 1, "scale", 0);
  if (stages > 1) {
    c.model.tied = false;
    c.model.layers = stages - 1;
    c.pipeline = {.schedule = Schedule::kOneForwardOneBackward};
    for (int cut = 0; cut < stages - 1; ++cut) c.pipeline->cuts.push_back(cut);
  }
  ReferenceOracle oracle;
  const Trial trial = run_trial(subject, oracle, c, {.timeout = Seconds(600)});
  ASSERT_EQ(trial.observed.status, Trace::Status::kCompleted) << trial.observed.message;
  ASSERT_EQ(trial.observed.ranks.size(), shape.world_size * stages);
  for (const auto judge : {judge_loss, judge_update, judge_replicas}) {
    EXPECT_EQ(judge(trial).outcome, Judgement::Outcome::kHolds) << judge(trial).message;
  }
}

TEST(Scale, SixtyFourRanks) {
  expect_conforms({.world_size = 64, .accumulation_steps = 2, .steps = 2, .counts = Counts::kUneven});
}

TEST(Scale, Accumulation256) {
  expect_conforms({.world_size = 2, .accumulation_steps = 256, .counts = Counts::kUneven});
}

TEST(Scale, EightStagesOfEightReplicas) {
  expect_conforms({.world_size = 8, .accumulation_steps = 12, .counts = Counts::kUneven}, 8);
}

}  // namespace
}  // namespace isoloss::conformance
