#include "isoloss/engine/pipeline/pipeline.h"

#include <gtest/gtest.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <functional>

#include "fixtures.h"
#include "isoloss/engine/comm/in_process.h"

namespace isoloss::engine {
namespace {

constexpr int64_t kVocabulary = 7;
constexpr int64_t kWidth = 4;
constexpr double kTolerance = 1e-11;  // everything is float64

// Runs `rank_main` with options that hold the rank's two groups.
void run_grid(int stages, int replicas, const std::function<void(PipelineOptions, int stage, int replica)>& rank_main) {
  run_in_process(stages * replicas, [&](Group world) {
    const int stage = world->getRank() % stages, replica = world->getRank() / stages;
    std::vector<int> row, column;
    for (int s = 0; s < stages; ++s) row.push_back(replica * stages + s);
    for (int r = 0; r < replicas; ++r) column.push_back(r * stages + stage);
    rank_main({.stages = in_process_subgroup(*world, row), .replicas = in_process_subgroup(*world, column)}, stage,
              replica);
  });
}

std::string hidden(int stage) { return "hidden" + std::to_string(stage); }

// Every stage reads the mask, and the first one's values of each kind go to all the others. Stage 1 of 4 has no weight.
Stage stage_of(int index, int stages, const at::Tensor& table, const at::Tensor& weight) {
  Stage stage{.reads = {"mask"}, .writes = {hidden(index)}};
  const std::vector<std::string> extras{"skip", "even", "length", "nothing"};
  for (const std::string& name : extras) (index == 0 ? stage.writes : stage.reads).push_back(name);
  stage.reads.push_back(index == 0 ? "tokens" : hidden(index - 1));
  if (index == stages - 1) stage.writes.push_back("logits");
  stage.forward = [=](const Values& in) {
    Values out;
    at::Tensor x;
    if (index == 0) {
      const at::Tensor& tokens = in.at("tokens");
      x = at::embedding(table, tokens);
      out = {{"skip", x.sin().transpose(0, 2)},
             {"even", tokens.remainder(2).eq(0)},
             {"length", at::full({}, tokens.size(1), at::kLong)},
             {"nothing", x.narrow(1, 0, 0)}};
    } else {
      x = in.at(hidden(index - 1)).mul_(2) + in.at("nothing").sum() +
          in.at("skip").transpose(0, 2) * in.at("even").unsqueeze(-1) / in.at("length");
    }
    if (index != 1 || stages != 4) x = x.matmul(weight);
    out[hidden(index)] = x = x.tanh() * in.at("mask").unsqueeze(-1);
    if (index == stages - 1) out["logits"] = x.matmul(table.t());
    return out;
  };
  return stage;
}

Losses losses_of(const Values& in) {
  return {{"lm", causal_lm_loss(in.at("logits"), in.at("labels"))}, {"aux", {in.at("skip").square().mean(), 1}}};
}

Window window_of(const std::vector<Values>& batches) {
  std::vector<int64_t> targets;
  for (const Values& batch : batches) targets.push_back(causal_lm_targets(batch.at("labels")));
  return Window({Term::token_mean("lm", 1, targets), Term::batch_mean("aux", 0.5, batches.size())});
}

Values draw_batch() {
  const at::Tensor tokens = at::randint(kVocabulary, {*in_range(1, 3), *in_range(2, 6)}, at::kLong);
  return {{"tokens", tokens},
          {"mask", at::rand(tokens.sizes()).lt(0.8)},
          {"labels", at::randint_like(tokens, kVocabulary).masked_fill(at::rand(tokens.sizes()).lt(0.3), kNoTarget)}};
}

at::Tensor copy_of(const at::Tensor& weight) { return weight.detach().clone().requires_grad_(); }

TEST(Pipeline, MakesTheUnsplitStep) {
  at::manual_seed(0);
  EXPECT_TRUE(rc::check([] {
    const int stages = *in_range(1, 5), replicas = *in_range(1, 3), checkpointed = *in_range(0, 16);
    const auto order = *in_range(0, 2) ? PipelineSchedule::kGPipe : PipelineSchedule::kOneFOneB;
    const double max_norm = *in_range(0, 2) ? 0.1 : 1e9;
    std::map<std::string, int64_t> suppliers;  // a bit for each stage
    for (const char* name : {"tokens", "mask", "labels", "window"}) suppliers[name] = *in_range(1, 1 << stages);
    std::vector<std::vector<Values>> data(replicas);
    std::vector<Values> all;
    for (int r = 0; r < replicas; ++r) {
      for (int64_t i = *in_range(r == 0, 9); i > 0; --i) all.push_back(data[r].emplace_back(draw_batch()));
    }

    std::vector<at::Tensor> start, want;  // each stage's weight, then the table
    for (int s = 0; s <= stages; ++s)
      start.push_back(at::randn({s < stages ? kWidth : kVocabulary, kWidth}, at::kDouble));
    for (const at::Tensor& weight : start) want.push_back(copy_of(weight));
    torch::optim::SGD unsplit(want, 0.5);
    Engine engine(unsplit, {.max_grad_norm = max_norm});
    std::vector<StepResult> results;
    for (int step = 0; step < 2; ++step) {
      engine.begin_step(window_of(all));
      for (Values values : all) {
        for (int s = 0; s < stages; ++s) {
          Values copies;
          for (const auto& [name, value] : values) copies[name] = value.clone();
          values.merge(stage_of(s, stages, want.back(), want[s]).forward(copies));
        }
        engine.backward(losses_of(values));
      }
      results.push_back(engine.step());
    }

    run_grid(stages, replicas, [&](PipelineOptions options, int s, int r) {
      // Only the first replica, and for the table its first stage, starts from the right values.
      const at::Tensor weight = copy_of(start[s] + r), table = copy_of(start.back() + r + s);
      Stage stage = stage_of(s, stages, table, weight);
      std::vector<at::Tensor> parameters;
      const bool has_weight = s != 1 || stages != 4, has_table = s == 0 || s == stages - 1;
      if (has_weight) parameters.push_back(weight);
      if (has_table) parameters.push_back(stage.tied["table"] = table);
      stage.checkpoint = checkpointed >> s & 1;
      int64_t forwards = 0;
      stage.forward = [&, inner = stage.forward](const Values& in) { return ++forwards, inner(in); };
      options.order = order;
      options.max_grad_norm = max_norm;
      options.scaler = GradScaler::dynamic({.growth_interval = 1});
      torch::optim::SGD optimizer(parameters, 0.5);
      Pipeline pipeline(optimizer, stage, {{"logits", "labels", "skip"}, losses_of}, options);

      std::vector<Values> mine = data[r];
      for (Values& batch : mine)
        std::erase_if(batch, [&](auto& input) { return !(suppliers.at(input.first) >> s & 1); });
      if (!mine.empty() && mine[0].empty()) mine.clear();
      for (const StepResult& expected : results) {
        const StepResult got =
            suppliers.at("window") >> s & 1 ? pipeline.step(mine, window_of(data[r])) : pipeline.step(mine);
        EXPECT_NEAR(got.loss, expected.loss, kTolerance);
        EXPECT_NEAR(got.grad_norm, expected.grad_norm, kTolerance * (1 + expected.grad_norm));
        EXPECT_EQ(got.terms.at("lm").count, expected.terms.at("lm").count);
      }
      EXPECT_TRUE(!has_weight || weight.allclose(want[s], kTolerance, kTolerance));
      EXPECT_TRUE(!has_table || table.allclose(want.back(), kTolerance, kTolerance));
      const int64_t length = data[r].size();
      EXPECT_EQ(forwards, 2 * length * (stage.checkpoint ? 2 : 1));
      EXPECT_EQ(pipeline.peak_live_micro_batches(),
                order == PipelineSchedule::kGPipe ? length : std::min<int64_t>(length, stages - s));
    });
    RC_ASSERT(!testing::Test::HasFailure());
  }));
}

// One rank of a chain of three stages, each of which multiplies by its weight.
struct Chain {
  Chain(int index, at::ScalarType dtype = at::kFloat) : weight(parameter(1, dtype)), optimizer({weight}, 0.25) {
    const std::string from = index == 0 ? "x" : hidden(index - 1), to = hidden(index);
    stage = {"part" + std::to_string(index), {from}, {to}, [=, this](const Values& in) {
               return Values{{to, hook(in.at(from) * weight)}};
             }};
  }

  at::Tensor weight;
  torch::optim::SGD optimizer;
  std::function<at::Tensor(at::Tensor)> hook = [](at::Tensor x) { return x; };
  Stage stage;
  Objective objective{{hidden(2), "y"}, [](const Values& in) {
                        return Losses{{kOnlyTerm, {(in.at(hidden(2)) * in.at("y")).mean(), 1}}};
                      }};
  std::vector<Values> batches = std::vector<Values>(4, {{"x", at::ones({64})}, {"y", at::ones({64})}});
  std::optional<Window> window = Window::batch_mean(4);
};

// `mistake` is made on one replica only.
void expect_everywhere(const char* text, const std::function<void(Chain&, int stage)>& mistake) {
  run_grid(3, 2, [&](const PipelineOptions& options, int s, int r) {
    Chain chain(s);
    if (s != 0) chain.batches.clear(), chain.window.reset();
    if (r == 1) mistake(chain, s);
    chain.hook = [](at::Tensor x) { return ADD_FAILURE() << "a stage ran", x; };
    const auto step = [&] {
      Pipeline(chain.optimizer, chain.stage, chain.objective, options).step(chain.batches, chain.window);
    };
    EXPECT_THAT(step, raises(text));
  });
}

TEST(Pipeline, AMistakeRaisesOnEveryRankBeforeAnyStageRuns) {
  expect_everywhere("'mask', which stage 1 ('part1') reads", [](Chain& c, int s) {
    if (s == 1) c.stage.reads.push_back("mask");
  });
  expect_everywhere("'hidden0' is written by stage 0 ('part0') and by stage 2", [](Chain& c, int s) {
    if (s == 2) c.stage.writes.push_back(hidden(0));
  });
  expect_everywhere("cycle, but stage 0 ('part0') reads 'hidden1'", [](Chain& c, int s) {
    if (s == 0) c.stage.reads.push_back(hidden(1));
  });
  expect_everywhere("micro-batch 2 'x' at stage 0 ('part0') is Float[64] and 'y'", [](Chain& c, int s) {
    if (s == 0) c.batches[2]["y"] = at::ones({3});
  });
  expect_everywhere("'y' is missing from micro-batch 3", [](Chain& c, int s) {
    if (s == 0) c.batches[3].erase("y");
  });
  expect_everywhere("'hidden1' is supplied at stage 0", [](Chain& c, int s) {
    if (s == 0) c.batches[0][hidden(1)] = at::ones({64});
  });
  expect_everywhere("must give the window", [](Chain& c, int) { c.window.reset(); });
  expect_everywhere("same window", [](Chain& c, int s) { c.window = Window::token_mean({1, 1, 1, s}); });
  expect_everywhere("stage 2 ('part2') supplies 1", [](Chain& c, int s) {
    if (s == 2) c.batches.resize(1);
  });
  expect_everywhere("'w' of stage 0 ('part0') is not", [](Chain& c, int) { c.stage.tied["w"] = parameter(1); });

  run_grid(2, 1, [](PipelineOptions options, int s, int) {
    Chain c(s);
    const std::vector<Stage> three{c.stage, c.stage, {.name = "head"}};
    EXPECT_THAT([&] { Pipeline(c.optimizer, three, c.objective, options); }, raises("stage 2 ('head') has none"));
    options.max_grad_norm = 1 + s;
    EXPECT_THAT([&] { Pipeline(c.optimizer, c.stage, c.objective, options); }, raises("same options"));
  });
}

// Every rank catches the error, so it has travelled in messages and not through the in-process group's own alarm.
TEST(Pipeline, AnExceptionReachesEveryRankAndTheNextStepWorks) {
  for (int place = 0; place < 6; ++place) {
    run_grid(3, 2, [&](const PipelineOptions& options, int s, int r) {
      Chain chain(s);
      int calls = 0;
      chain.hook = [&](at::Tensor x) {
        if (s != place / 2 || r != 1 || ++calls != 3) return x;
        if (place % 2 == 0) throw std::runtime_error("broken");
        x.register_hook([](const at::Tensor&) -> at::Tensor { throw std::runtime_error("broken"); });
        return x;
      };
      Pipeline pipeline(chain.optimizer, chain.stage, chain.objective, options);
      const std::string text = c10::str("('part", place / 2, "') failed in the ", place % 2 ? "backward" : "forward",
                                        " pass of micro-batch 2: broken");
      EXPECT_THAT([&] { pipeline.step(chain.batches, chain.window); }, raises(text.c_str()));
      EXPECT_EQ(pipeline.step(chain.batches, chain.window).loss, 1);
      EXPECT_EQ(chain.weight.item<double>(), 0.75);
    });
  }
}

TEST(Pipeline, ARecomputedPassDrawsTheSameNumbers) {
  run_grid(3, 2, [](const PipelineOptions& options, int s, int) {
    Chain chain(s);
    chain.stage.checkpoint = s != 1;
    chain.hook = [](at::Tensor x) { return at::dropout(x, 0.3, true); };
    Pipeline pipeline(chain.optimizer, chain.stage, chain.objective, options);
    // The loss is linear in each weight, which is 1, so it equals its gradient if both saw the same dropout.
    const double loss = pipeline.step(chain.batches, chain.window).loss;
    EXPECT_NEAR(chain.weight.item<double>(), 1 - 0.25 * loss, 1e-6);
  });
}

TEST(Pipeline, AnOverflowInOneStageSkipsTheStepInAll) {
  run_grid(3, 2, [](PipelineOptions options, int s, int) {
    Chain chain(s, s == 1 ? at::kHalf : at::kFloat);
    options.scaler = GradScaler::dynamic({.initial_scale = 1 << 18});
    Pipeline pipeline(chain.optimizer, chain.stage, chain.objective, options);
    EXPECT_TRUE(pipeline.step(chain.batches, chain.window).skipped);
    EXPECT_EQ(pipeline.scaler().scale(), 1 << 17);
    EXPECT_EQ(chain.weight.item<double>(), 1);
    EXPECT_FALSE(pipeline.step(chain.batches, chain.window).skipped);
    EXPECT_EQ(chain.weight.item<double>(), 0.75);
  });
}

using pipeline::Instruction;
using pipeline::Pass;

void send_all(const std::vector<std::vector<Instruction>>& programs) {
  run_in_process(programs.size(), [&](Group group) {
    for (const auto& [kind, action, peer] : programs[group->getRank()]) {
      std::vector<at::Tensor> message{at::zeros({1})};
      const int tag = 2 * action.micro_batch + (action.pass == Pass::kBackward);
      if (kind == Instruction::kSend) group->send(message, peer, tag)->wait();
      if (kind == Instruction::kReceive) group->recv(message, peer, tag)->wait();
    }
  });
}

TEST(PipelineSchedule, TheGlobalOrderEndsWithAnyLinks) {
  EXPECT_TRUE(rc::check([] {
    const int stages = *in_range(1, 8);
    std::vector<pipeline::Link> links;
    for (int to = 0; to < stages; ++to) {
      for (int from = 0; from < to; ++from) {
        if (*in_range(0, 2)) links.push_back({from, to});
      }
    }
    const auto order = *in_range(0, 2) ? PipelineSchedule::kGPipe : PipelineSchedule::kOneFOneB;
    send_all(programs_of(pipeline::timetable_of(order, stages, *in_range(0, 10)), links));
  }));
}

TEST(PipelineSchedule, ReceivingJustBeforeAndSendingJustAfterEachActionDeadlocks) {
  const pipeline::Timetable timetable = pipeline::timetable_of(PipelineSchedule::kOneFOneB, 2, 2);
  std::vector<std::vector<Instruction>> naive(2);
  for (int stage = 0; stage < 2; ++stage) {
    for (const pipeline::Action& action : timetable[stage]) {
      const bool sends = (action.pass == Pass::kForward) == (stage == 0);
      naive[stage].push_back({sends ? Instruction::kSend : Instruction::kReceive, action, 1 - stage});
    }
  }
  EXPECT_THAT([&] { send_all(naive); },
              testing::ThrowsMessage<GroupError>(testing::HasSubstr("rank 0 waits for rank 1 in send")));
  EXPECT_NO_THROW(send_all(programs_of(timetable, {{0, 1}})));
  EXPECT_THAT([] { pipeline::programs_of({{{Pass::kBackward, 0}, {Pass::kForward, 0}}}, {}); }, raises("never"));
}

}  // namespace
}  // namespace isoloss::engine
