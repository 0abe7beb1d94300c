#include "isoloss/engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <functional>
#include <tuple>

#include "fixtures.h"
#include "isoloss/engine/buckets.h"
#include "isoloss/engine/comm/in_process.h"
#include "isoloss/reference/cross_entropy.h"

namespace isoloss::engine {
namespace {

using Split = std::vector<std::vector<int64_t>>;  // one step's target counts: [rank][micro-batch]

constexpr int64_t kVocabulary = 11;
constexpr int64_t kLength = 7;
constexpr double kFp32Tolerance = 1e-5;  // about 20 ulps of a loss or a logit near 4

// For a bigram model, whose logits are the rows of a table.
struct Batch {
  at::Tensor tokens;
  at::Tensor labels;
};

Batch random_batch(int64_t targets) {
  const at::Tensor tokens = at::randint(kVocabulary, {1, kLength}, at::kLong);
  const at::Tensor labels = tokens.clone();
  labels.slice(1, 1 + targets).fill_(kNoTarget);
  return {tokens, labels};
}

// Trains on each split in turn, and compares each step with the unsplit one in float64.
void check_against_unsplit(const std::vector<Split>& steps, Reduction reduction) {
  const int world_size = steps[0].size();
  std::vector<std::vector<std::vector<Batch>>> batches(steps.size(), std::vector<std::vector<Batch>>(world_size));
  std::vector<at::Tensor> weights{2 * at::randn({kVocabulary, kVocabulary})};
  std::vector<StepResult> results;
  for (size_t s = 0; s < steps.size(); ++s) {
    for (int rank = 0; rank < world_size; ++rank) {
      for (const int64_t targets : steps[s][rank]) batches[s][rank].push_back(random_batch(targets));
    }
  }

  std::vector<at::Tensor> replicas(world_size);
  const at::Tensor start = weights[0];
  run_in_process(world_size, [&](const Group& group) {
    const int rank = group->getRank();
    const at::Tensor table = replicas[rank] = (start * (rank + 1)).requires_grad_();
    torch::optim::SGD optimizer({table}, 1.0);
    Engine engine(optimizer, {.group = group});
    for (size_t s = 0; s < steps.size(); ++s) {
      engine.begin_step(reduction == Reduction::kTokenMean ? Window::token_mean(steps[s][rank])
                                                           : Window::batch_mean(steps[s][rank].size()));
      for (const Batch& b : batches[s][rank]) engine.backward(causal_lm_loss(at::embedding(table, b.tokens), b.labels));
      const StepResult result = engine.step();
      if (rank != 0) continue;
      results.push_back(result);
      weights.push_back(table.detach().clone());
    }
  });
  for (const at::Tensor& replica : replicas) RC_ASSERT(replica.equal(replicas[0]));

  for (size_t s = 0; s < steps.size(); ++s) {
    const at::Tensor table = weights[s].to(at::kDouble).requires_grad_();
    at::Tensor sum = 0 * table.sum();
    int64_t count = 0;
    for (int rank = 0; rank < world_size; ++rank) {
      for (size_t i = 0; i < steps[s][rank].size(); ++i) {
        const auto& [tokens, labels] = batches[s][rank][i];
        const at::Tensor losses =
            reference::token_losses(at::embedding(table, tokens).slice(1, 0, -1), labels.slice(1, 1)).sum();
        const int64_t targets = steps[s][rank][i];
        sum = sum + (reduction == Reduction::kTokenMean ? losses : losses / std::max<int64_t>(targets, 1));
        count += reduction == Reduction::kTokenMean ? targets : 1;
      }
    }
    const at::Tensor loss = sum / std::max<int64_t>(count, 1);
    loss.backward();
    RC_ASSERT(results[s].count == count);
    RC_ASSERT(std::abs(results[s].loss - loss.item<double>()) < kFp32Tolerance);
    RC_ASSERT((table - table.grad() - weights[s + 1]).abs().max().item<double>() < kFp32Tolerance);
  }
}

TEST(Engine, AnySplitEqualsTheUnsplitStep) {
  EXPECT_TRUE(rc::check([] {
    at::manual_seed(*in_range(0, 1000));
    std::vector<Split> steps(*in_range(1, 4), Split(*in_range(1, 9)));
    for (Split& split : steps) {
      for (auto& window : split) {
        window.resize(*in_range(0, 5));
        for (int64_t& targets : window) targets = *in_range(0, kLength);
      }
    }
    check_against_unsplit(steps, *rc::gen::element(Reduction::kTokenMean, Reduction::kBatchMean));
  }));
}

TEST(Engine, AWeightedMeanIsOverTheWeightsOfAllRanks) {
  const at::Tensor class_weights = at::tensor({0.0, 0.25, 1.5});
  const at::Tensor labels = at::tensor({0, 1, 2, 2, 1, 0, 2, 1}, at::kLong);
  const at::Tensor start = at::arange(24.0).sin().view({8, 3});
  const at::Tensor whole = start.to(at::kDouble).requires_grad_();
  const at::Tensor want = at::cross_entropy_loss(whole, labels, class_weights.to(at::kDouble));
  want.backward();
  run_in_process(2, [&](const Group& group) {
    const at::Tensor logits = start.clone().requires_grad_();
    torch::optim::SGD optimizer({logits}, 1.0);
    Engine engine(optimizer, {.group = group});
    // The first micro-batch of rank 0 has a target, but no weight.
    const auto window = (at::arange(4) + 4 * group->getRank()).split_with_sizes({1, 3});
    std::vector<double> sums;
    for (const at::Tensor& rows : window) sums.push_back(class_weight_sum(labels.index({rows}), class_weights));
    engine.begin_step(Window::weighted_mean(sums));
    EXPECT_THAT([&] { engine.backward(classification_loss(logits, labels, class_weights)); },
                testing::ThrowsMessage<c10::Error>(testing::HasSubstr("but add up to 5.25")));
    for (const at::Tensor& rows : window)
      engine.backward(classification_loss(logits.index({rows}), labels.index({rows}), class_weights));
    EXPECT_NEAR(engine.step().loss, want.item<double>(), kFp32Tolerance);
    EXPECT_LT((whole - whole.grad() - logits).abs().max().item<double>(), kFp32Tolerance);
  });
}

TEST(Engine, BackwardReturnsTheShareThatScaleLossGives) {
  run_in_process(2, [](const Group& group) {
    const at::Tensor w = parameter(6);
    torch::optim::SGD optimizer({w}, 1.0);
    Engine engine(optimizer, {.group = group});
    engine.begin_step(Window::batch_mean(3));
    for (int i = 0; i < 3; ++i) {
      EXPECT_FLOAT_EQ(engine.scale_loss(w).item<float>(), 2);
      EXPECT_FLOAT_EQ(engine.backward(w).item<float>(), 2);
    }
    EXPECT_DOUBLE_EQ(engine.step().loss, 6);

    // Means of 5 over 1 target and 10 over 3: (5 + 30) / 4.
    const bool first = group->getRank() == 0;
    engine.begin_step(Window::token_mean({first ? 1 : 3}));
    EXPECT_FLOAT_EQ(engine.backward(first ? w : 2 * w).item<float>(), first ? 2.5 : 15);
    EXPECT_DOUBLE_EQ(engine.step().loss, 8.75);
    EXPECT_FLOAT_EQ(w.item<float>(), 5 - 1.75);
  });
}

TEST(Engine, AStepWithoutATargetChangesNothing) {
  const at::Tensor w = parameter(1);
  torch::optim::AdamW optimizer({w});
  Engine engine(optimizer);
  engine.begin_step(Window::token_mean({0}));
  EXPECT_EQ(engine.backward(w * NAN).item<float>(), 0);
  const StepResult result = engine.step();
  EXPECT_EQ(result.loss, 0);
  EXPECT_EQ(result.count, 0);
  EXPECT_TRUE(result.skipped);
  EXPECT_EQ(w.item<float>(), 1);
  EXPECT_TRUE(optimizer.state().empty());
}

TEST(Engine, ParametersMayBeUnusedOnSomeRanksOrAll) {
  run_in_process(2, [](const Group& group) {
    const at::Tensor first = parameter(1), second = parameter(1, at::kBFloat16), unused = parameter(1);
    torch::optim::SGD optimizer({first, second, unused}, torch::optim::SGDOptions(1.0).weight_decay(0.25));
    Engine engine(optimizer, {.group = group});
    engine.begin_step(Window::batch_mean(1));
    EXPECT_EQ(engine.backward(group->getRank() == 0 ? first : second).scalar_type(), at::kFloat);
    engine.step();
    EXPECT_EQ(first.item<float>(), 0.25);
    EXPECT_EQ(second.item<float>(), 0.25);
    EXPECT_EQ(unused.item<float>(), 1);
  });
}

TEST(Engine, ForwardReturnsWhatTheModelReturns) {
  struct TwoHeads {
    at::Tensor w;
    std::tuple<at::Tensor, int> forward(int tag) const { return {w, tag}; }
  };
  const TwoHeads model{parameter(3)};
  torch::optim::SGD optimizer({model.w}, 1.0);
  Engine engine(optimizer, {.scaler = GradScaler::fixed(8)});
  engine.begin_step(Window::batch_mean(4));
  EXPECT_TRUE(std::get<0>(engine.forward(model, 7)).is_same(model.w));
  EXPECT_EQ(std::get<1>(engine.forward(&model, 7)), 7);
  EXPECT_EQ(&engine.forward([&]() -> const at::Tensor& { return model.w; }), &model.w);
}

// Each term has its own weight, parameter and counts, and is the mean square of its parameter minus some samples.
TEST(Engine, EachTermHasItsOwnMeanInStepsAndEvaluation) {
  EXPECT_TRUE(rc::check([] {
    using Samples = std::map<std::string, at::Tensor>;
    const std::map<std::string, double> weights{{"lm", 1}, {"entropy", -0.25}, {"watched", 0}};
    at::manual_seed(*in_range(0, 1000));
    std::vector<std::vector<Samples>> windows(*in_range(1, 5));
    Samples all;
    for (const auto& [name, weight] : weights) all[name] = at::empty({0}, at::kDouble);
    for (auto& window : windows) {
      window.resize(*in_range(0, 4));
      for (Samples& batch : window) {
        for (auto& [name, samples] : all) {
          batch[name] = at::randn({*in_range(0, 4)}, at::kDouble);
          samples = at::cat({samples, batch[name]});
        }
      }
    }
    const int64_t bucket_bytes = *rc::gen::element(1, 16, 1000);

    StepResult result;
    Means evaluated;
    Samples trained;
    run_in_process(std::ssize(windows), [&](const Group& group) {
      const std::vector<Samples>& window = windows[group->getRank()];
      Samples model;
      std::vector<at::Tensor> parameters;
      std::vector<Term> terms;
      for (const auto& [name, weight] : weights) {
        parameters.push_back(model[name] = parameter(1, at::kDouble));
        terms.push_back(Term::token_mean(name, weight, {}));
        for (const Samples& batch : window) terms.back().counts.push_back(batch.at(name).numel());
      }
      const auto losses_of = [&](const Samples& batch) {
        Losses losses;
        for (const auto& [name, x] : batch) {
          // The mean of no samples is NaN. One term leaves it out, and the others hand it in.
          if (x.numel() > 0 || name != "lm") losses[name] = {(model[name] - x).square().mean(), x.numel()};
        }
        return losses;
      };
      torch::optim::SGD optimizer(parameters, 1.0);
      Engine engine(optimizer, {.group = group, .bucket_bytes = bucket_bytes});
      const Means means = engine.evaluate({"lm", "entropy", "watched"}, window, losses_of);
      engine.begin_step(Window(terms));
      for (const Samples& batch : window) engine.backward(losses_of(batch));
      const StepResult step = engine.step();
      if (group->getRank() == 0) std::tie(result, evaluated, trained) = std::tie(step, means, model);
    });

    double loss = 0;
    for (const auto& [name, x] : all) {
      const double count = std::max<double>(x.numel(), 1);
      const double mean = (1 - x).square().sum().item<double>() / count;
      const double gradient = weights.at(name) * 2 * (1 - x).sum().item<double>() / count;
      for (const Mean& got : {result.terms.at(name), evaluated.at(name)}) {
        RC_ASSERT(got.count == x.numel());
        RC_ASSERT(std::abs(got.value - mean) < 1e-12);
      }
      RC_ASSERT(std::abs(trained[name].item<double>() - (1 - gradient)) < 1e-12);
      loss += weights.at(name) * mean;
    }
    RC_ASSERT(std::abs(result.loss - loss) < 1e-12);
  }));
}

TEST(Engine, LossesMustMatchTheWindowsTerms) {
  const at::Tensor w = parameter(4);
  torch::optim::SGD optimizer({w}, 1.0);
  Engine engine(optimizer);
  const Term a = Term::token_mean("a", 1, {2}), b = Term::batch_mean("b", 0.5, 1);
  EXPECT_THAT([&] { Window({a, a}); }, raises("'a' comes twice"));
  EXPECT_THAT([&] { Window({a, Term::batch_mean("b", 1, 3)}); }, raises("'a' has 1 and 'b' has 3"));
  EXPECT_THAT([&] { Window({Term::batch_mean("b", NAN, 1)}); }, raises("must be finite"));
  EXPECT_THAT([&] { engine.evaluate(std::vector{Loss{w, -1}}, std::identity{}); }, raises("but is -1"));

  engine.begin_step(Window({a, b}));
  EXPECT_THAT([&] { engine.backward(w); }, raises("several terms (a, b)"));
  EXPECT_THAT([&] { engine.backward({{"a", {w, 2}}}); }, raises("a loss for 'b'"));
  EXPECT_THAT([&] { engine.backward({{"a", {w, 2}}, {"c", {w, 1}}}); }, raises("none is named 'c'"));
  EXPECT_THAT([&] { engine.backward({{"a", {w, 2}}, {"b", {w.detach(), 1}}}); }, raises("'b' must require a gradient"));
  EXPECT_EQ(engine.scale_loss({{"a", {w, 2}}, {"b", {3 * w, 9}}}).item<float>(), 10);
  EXPECT_EQ(engine.backward({{"a", {w, 2}}, {"b", {3 * w, 9}}}).item<float>(), 10);
  EXPECT_EQ(engine.step().terms.at("b").value, 12);
  EXPECT_EQ(w.item<float>(), 4 - 2.5);
}

TEST(Engine, BucketsHoldAlignedTensorsOfOneDtypeUpToTheirSize) {
  const std::vector<at::Tensor> tensors{at::ones(2), at::ones(1, at::kDouble), at::ones(2), at::ones(9), at::ones(1)};
  std::vector<int64_t> sizes;
  for (const Bucket& bucket : buckets_of(tensors, 32)) {
    const at::Tensor flat = flat_buffer(bucket);
    sizes.push_back(flat.numel());
    for (const at::Tensor& view : views_of(flat, bucket))
      EXPECT_EQ(view.storage_offset() * view.element_size() % 16, 0);
  }
  EXPECT_THAT(sizes, testing::ElementsAre(8, 2, 12, 4));
}

TEST(Engine, MisuseRaisesAndChangesNothing) {
  const at::Tensor w = parameter(4);
  torch::optim::SGD optimizer({w}, 1.0);
  Engine engine(optimizer);
  EXPECT_THAT([&] { engine.backward(w); }, raises("backward: no step is open"));
  EXPECT_THAT([&] { engine.step(); }, raises("step: no step is open"));
  EXPECT_THAT([] { Window::token_mean({1, -2}); }, raises("target_counts[1] is -2"));
  EXPECT_THAT([] { Window::batch_mean(-1); }, raises("is -1"));

  engine.begin_step(Window::token_mean({1, 3}));
  engine.backward(w);
  EXPECT_THAT([&] { engine.step(); }, raises("only 1 of its 2"));
  EXPECT_THAT([&] { engine.begin_step(Window::batch_mean(1)); }, raises("still open"));
  EXPECT_THAT([&] { engine.backward(w.expand({2})); }, raises("has shape [2]"));
  EXPECT_THAT([&] { engine.backward(w.detach()); }, raises("detached"));
  EXPECT_THAT([&] { engine.backward(Loss{w, 4}); }, raises("the 3 targets"));
  engine.backward(Loss{2 * w, 3});
  EXPECT_THAT([&] { engine.backward(w); }, raises("call `step`"));
  EXPECT_EQ(engine.step().loss, 7);
  EXPECT_EQ(w.item<float>(), 4 - 1.75);
}

TEST(Engine, RanksThatDisagreeAllRaise) {
  run_in_process(2, [](const Group& group) {
    const bool first = group->getRank() == 0;
    torch::optim::SGD transposed({at::ones({first ? 2 : 3, first ? 3 : 2}).requires_grad_()}, 1.0);
    EXPECT_THAT([&] { Engine(transposed, {.group = group}); }, raises("same shapes and dtypes"));

    torch::optim::SGD optimizer({parameter(1)}, 1.0);
    EXPECT_THAT([&] { Engine(optimizer, {.group = group, .scaler = GradScaler::fixed(first ? 2 : 4)}); },
                raises("the same options"));
    Engine engine(optimizer, {.group = group});
    EXPECT_THAT([&] { engine.evaluate({first ? "a" : "b"}, std::vector<Losses>{}, std::identity{}); },
                raises("the same terms"));
    EXPECT_THAT([&] { engine.begin_step(first ? Window::token_mean({1}) : Window::batch_mean(1)); },
                raises("one reduction"));
    EXPECT_NO_THROW(engine.begin_step(Window::batch_mean(1)));
  });
}

}  // namespace
}  // namespace isoloss::engine
