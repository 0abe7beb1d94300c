#include <gtest/gtest.h>
#include <torch/optim/sgd.h>

#include <filesystem>
#include <random>

#include "fixtures.h"
#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/pipeline/pipeline.h"

namespace isoloss::engine {
namespace {

struct Whole {
  at::Tensor inputs = at::randn({6, 4}, at::kDouble);
  at::Tensor gain = at::randn({4}, at::kDouble);
  at::Tensor up = at::randn({8, 4}, at::kDouble);
  at::Tensor down = at::randn({4, 8}, at::kDouble);
};

// Two layers without sequence parallelism, of which each rank of the group holds a part.
struct Part {
  Part(const Whole& whole, const Group& tensor)
      : group(tensor),
        inputs(whole.inputs),
        gain(whole.gain.clone().requires_grad_()),
        up(slice_of(whole.up, 0, tensor).clone().requires_grad_()),
        down(slice_of(whole.down, 1, tensor).clone().requires_grad_()),
        optimizer({gain, up, down}, torch::optim::SGDOptions(0.1).momentum(0.5)),
        engine(optimizer, {.max_grad_norm = 1.0, .axes = {.tensor = tensor, .sharded = {up, down}}}) {}

  StepResult step() {
    engine.begin_step(Window::batch_mean(1));
    const at::Tensor hidden = at::linear(to_shards(inputs * gain, group), up).tanh();
    engine.backward(sum_shards(at::linear(hidden, down), group).square().mean());
    return engine.step();
  }

  Group group;
  at::Tensor inputs, gain, up, down;
  torch::optim::SGD optimizer;
  Engine engine;
};

TEST(TensorAxis, AResumedRunOnShardsFollowsTheWholeModel) {
  const Whole whole;
  Part alone(whole, {});
  const std::vector<StepResult> right{alone.step(), alone.step()};
  ASSERT_GT(right[0].grad_norm, 1);
  const auto folder = std::filesystem::temp_directory_path() / std::to_string(std::random_device{}());
  std::filesystem::create_directory(folder);
  run_in_process(4, [&](const Group& group) {
    Part first(whole, group);
    EXPECT_NEAR(first.step().grad_norm, right[0].grad_norm, 1e-9);
    first.engine.save(folder / "checkpoint");
    Part second(whole, group);
    second.engine.load(folder / "checkpoint");
    EXPECT_NEAR(second.step().loss, right[1].loss, 1e-7);
    EXPECT_TRUE(second.gain.allclose(alone.gain));
    EXPECT_TRUE(join_slices(second.up, 0, group).allclose(alone.up));
  });
  run_in_process(2, [&](const Group& group) {
    EXPECT_THAT([&] { Part(whole, group).engine.load(folder / "checkpoint"); },
                raises("-of-2\": there is no such file"));
  });
  std::filesystem::remove_all(folder);
}

TEST(TensorAxis, AMistakeRaisesOnEveryRankAndOverwritesNothing) {
  run_in_process(2, [](const Group& group) {
    const at::Tensor shard = parameter(group->getRank());
    torch::optim::SGD optimizer({shard}, 1.0);
    EXPECT_THAT([&] { Engine(optimizer, {.axes = {.tensor = group}}); }, raises("Axes: "));
    EXPECT_EQ(shard.item<double>(), group->getRank());
    EXPECT_THAT([&] { Engine(optimizer, {.axes = {.tensor = group, .sharded = {parameter(0)}}}); },
                raises("sharded[0] is not"));
    Engine engine(optimizer, {.axes = {.tensor = group, .sharded = {shard}}});
    EXPECT_THAT([&] { engine.begin_step(Window::token_mean({1 + group->getRank()})); }, raises("the same window"));
    EXPECT_THAT([&] { slice_of(at::zeros({3}), 0, group); }, raises("a multiple of the 2 ranks"));
  });
}

TEST(TensorAxis, AnOverflowInOneShardSkipsTheStepOnAll) {
  run_in_process(2, [](const Group& group) {
    const at::Tensor shard = parameter(1);
    torch::optim::SGD optimizer({shard}, 1.0);
    Engine engine(optimizer, {.axes = {.tensor = group, .sharded = {shard}}});
    engine.begin_step(Window::batch_mean(1));
    engine.backward(shard * (group->getRank() == 0 ? 1 : INFINITY));
    EXPECT_TRUE(engine.step().skipped);
    EXPECT_EQ(shard.item<double>(), 1);
  });
}

TEST(TensorAxis, APipelinesPeersMustGiveTheSameOptions) {
  run_in_process(2, [](const Group& group) {
    torch::optim::SGD optimizer({parameter(1)}, 1.0);
    const Stage stage{.forward = [](const Values&) { return Values{}; }};
    const Objective objective{.losses = [](const Values&) { return Losses{}; }};
    const PipelineOptions options{.max_grad_norm = 1.0 + group->getRank(), .axes = {.tensor = group}};
    EXPECT_THAT([&] { Pipeline(optimizer, stage, objective, options); }, raises("the same options"));
  });
}

TEST(ContextAxis, ATermThatNoSliceTrainsOnMovesNoWeight) {
  run_in_process(2, [](const Group& group) {
    const std::vector<at::Tensor> weights{parameter(1), parameter(1), parameter(1)};
    torch::optim::SGD optimizer(weights, torch::optim::SGDOptions(1).weight_decay(0.5));
    Engine engine(optimizer, {.axes = {.context = group}});
    const int64_t count = group->getRank();
    engine.begin_step(Window(
        {Term::token_mean("used", 1, {count}), Term::token_mean("shown", 0, {1}), Term::token_mean("empty", 1, {0})}));
    engine.backward(Losses{{"used", {weights[0] * 2, count}}, {"shown", {weights[1], 1}}, {"empty", {weights[2], 0}}});
    engine.step();
    EXPECT_EQ(weights[0].item<double>(), -1.5);
    EXPECT_EQ(weights[1].item<double>(), 1);
    EXPECT_EQ(weights[2].item<double>(), 1);
  });
}

TEST(ContextAxis, WhatWouldHangOrMisweighIsRefused) {
  run_in_process(2, [](const Group& group) {
    torch::optim::SGD optimizer({parameter(1)}, 1.0);
    Engine engine(optimizer, {.axes = {.context = group}});
    const int64_t rank = group->getRank();
    EXPECT_THAT([&] { engine.begin_step(Window::batch_mean(1)); }, raises("must not be a batch mean"));
    EXPECT_THAT([&] { engine.begin_step(Window::token_mean(std::vector<int64_t>(1 + rank, 1))); },
                raises("as many micro-batches"));
    engine.begin_step(Window::token_mean({rank}));
    if (rank == 0) {
      EXPECT_THAT([&] { engine.backward(Losses{}); }, raises("another context rank has targets"));
    }
  });
}

TEST(ContextAxis, ThreadsThatWouldWaitForEachOtherInARecomputationAreRefused) {
  run_in_process(2, [](const Group& group) {
    torch::optim::SGD optimizer({parameter(1)}, 1.0);
    const Stage stage{.forward = [](const Values&) { return Values{}; }, .checkpoint = true};
    const Objective objective{.losses = [](const Values&) { return Losses{}; }};
    EXPECT_THAT([&] { Pipeline(optimizer, stage, objective, {.axes = {.context = group}}); }, raises("are threads"));
  });
}

}  // namespace
}  // namespace isoloss::engine
