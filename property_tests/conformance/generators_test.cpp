#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "every_feature.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/run/describe.h"
#include "isoloss/conformance/run/settings.h"

namespace isoloss::conformance {
namespace {

Case draw(const Scenario& scenario, const Declaration& declaration, uint64_t seed, int index) {
  return draw_from(scenario, declaration, seed, index).c;
}

const Scenario& scenario_of(const std::string& property) {
  const std::vector<const Property*> all = selected_properties({});
  return (*std::ranges::find(all, property, &Property::name))->scenario;
}

void expect_well_formed(const Sample& sample, const Case& c) {
  ASSERT_GE(sample.length(), 2);
  for (int t = 1; t < sample.length(); ++t) {
    if (sample.labels[t] == kNoTarget) continue;
    EXPECT_TRUE(sample.attention_mask[t - 1] && sample.attention_mask[t]) << "a target touches padding";
    EXPECT_LT(sample.labels[t], c.model.vocab_size);
  }
}

void expect_well_formed(const Case& c) {
  for (const Step& step : c.steps) {
    ASSERT_EQ(std::ssize(step), c.replicas());
    const auto length = std::ssize(step.front());
    EXPECT_TRUE(length == c.accumulation_steps || (&step == &c.steps.back() && length < c.accumulation_steps));
    for (const Window& window : step) EXPECT_TRUE(std::ssize(window) == length || c.evaluate);
    for (const MicroBatch* batch : micro_batches(step)) {
      ASSERT_FALSE(batch->empty());
      for (const Sample& sample : *batch) expect_well_formed(sample, c);
    }
  }
}

TEST(Generators, EveryScenarioDrawsWhatItCoversAndTheSubjectAdmits) {
  const Declaration everything = with_every_feature(8);
  Declaration modest = with_every_feature(3);
  modest.reduction = Reduction::kBatchMean;
  modest.uniform_rows = true;
  modest.empty_step = false;
  Declaration plain_data = with_every_feature(3);
  plain_data.padding = Padding::kRight;
  plain_data.short_windows = false;
  plain_data.equal_counts = true;
  const std::vector<Declaration> declarations{everything, modest, plain_data};
  for (const Declaration& declaration : declarations) {
    for (const Property* property : selected_properties({})) {
      if (property->scenario.lacks(declaration)) continue;
      for (int index = 0; index < 2 * kSizeCycle; ++index) {
        const Case c = draw(property->scenario, declaration, 1, index);
        SCOPED_TRACE(property->name + ": " + describe(c));
        expect_well_formed(c);
        EXPECT_TRUE(property->scenario.accepts(declaration, c));
      }
    }
  }
}

// A label in the first position is what a count before the shift gets wrong.
void expect_every_edge_of_a_sample(const Case& c) {
  const std::vector<Sample> samples = samples_in_order(c.steps.front());
  EXPECT_TRUE(has_left_padding(c));
  EXPECT_TRUE(std::ranges::any_of(samples, [](const Sample& s) { return s.attention_mask.back() == 0; }));
  EXPECT_TRUE(std::ranges::any_of(samples, [](const Sample& s) { return s.labels.front() != kNoTarget; }));
}

TEST(Generators, AFirstCaseHoldsEveryEdgeOnEverySeed) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    for (const std::string suite : {"accumulation/", "world/"}) {
      const auto first = [&](const char* name) { return draw(scenario_of(suite + name), {.max_world = 4}, seed, 0); };
      for (const char* name : {"equal-tokens-loss", "uneven-tokens-loss", "short-window-loss", "several-steps-loss"}) {
        SCOPED_TRACE(suite + name);
        expect_every_edge_of_a_sample(first(name));
        EXPECT_GT(first(name).accumulation_steps, 1);
      }
      const Case mixed = first("any-split-loss");
      EXPECT_TRUE(has_uneven_counts(mixed) && has_empty_micro_batch(mixed) && has_short_window(mixed));
      EXPECT_GT(first("short-window-loss").steps.size(), 1);
      const int many = targets(first("many-targets-loss").steps.front());
      EXPECT_TRUE(many > 2048 && many % 2 == 1) << "fp16 holds " << many;
    }
  }
}

TEST(Generators, ASeedDecidesTheCases) {
  const Scenario& scenario = scenario_of("world/any-split-loss");
  const Declaration declaration{.max_world = 4};
  EXPECT_EQ(draw(scenario, declaration, 7, 3), draw(scenario, declaration, 7, 3));
  EXPECT_NE(draw(scenario, declaration, 7, 3), draw(scenario, declaration, 8, 3));
}

TEST(Generators, ReachEveryAccumulationCountAndWorldSize) {
  std::set<int> counts;
  std::set<int> sizes;
  for (int index = 0; index < 40 * kSizeCycle; ++index) {
    counts.insert(draw(scenario_of("accumulation/equal-tokens-loss"), {}, 1, index).accumulation_steps);
    sizes.insert(draw(scenario_of("world/equal-tokens-loss"), {.max_world = 8}, 1, index).world_size());
  }
  EXPECT_THAT(counts, testing::ElementsAre(2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16));
  EXPECT_THAT(sizes, testing::ElementsAre(2, 3, 4, 5, 6, 7, 8));
}

TEST(Shrink, SmallerCasesAreWellFormed) {
  for (int index = 0; index < 3; ++index) {
    for (const Case& c : smaller_cases(draw(scenario_of("world/any-split-loss"), {.max_world = 3}, 1, index))) {
      expect_well_formed(c);
    }
  }
}

TEST(Shrink, EndsAtTheSmallestCaseThatFails) {
  for (int index = 0; index < kSizeCycle; ++index) {
    const Case c = draw(scenario_of("accumulation/uneven-tokens-loss"), {}, 2, index);
    const Case smallest = shrink(c, [](const Case& next) { return has_uneven_counts(next); });
    EXPECT_EQ(smallest.accumulation_steps, 2);
    EXPECT_EQ(targets(smallest.steps.at(0)), 3);
    EXPECT_EQ(describe(shrink(c, [](const Case&) { return true; })), "1 micro-batch with 1 target, 1 rank");
  }
}

}  // namespace
}  // namespace isoloss::conformance
