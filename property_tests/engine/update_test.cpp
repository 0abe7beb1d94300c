#include <gtest/gtest.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>

#include <cmath>
#include <filesystem>
#include <memory>
#include <random>
#include <sstream>

#include "fixtures.h"
#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/engine.h"

namespace isoloss::engine {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;

StepResult step_on(Engine& engine, const at::Tensor& loss) {
  engine.begin_step(Window::batch_mean(1));
  engine.backward(loss);
  return engine.step();
}

TEST(Scaling, TheClippedUpdateDoesNotDependOnTheFactor) {
  for (const double scale : {0.25, 1.0, 1024.0}) {
    run_in_process(2, [&](const Group& group) {
      const at::Tensor a = parameter(1, at::kHalf), b = parameter(1);
      optim::SGD optimizer({a, b}, 1.0);
      Engine engine(optimizer, {.group = group, .scaler = GradScaler::fixed(scale), .max_grad_norm = 2.5});
      const StepResult result = step_on(engine, group->getRank() == 0 ? 6 * a : 8 * b);
      EXPECT_EQ(result.loss, 7);
      EXPECT_EQ(result.grad_norm, 5);
      EXPECT_NEAR(engine.master_weights()[0].item<double>(), 1 - 1.5, 1e-6);
      EXPECT_NEAR(b.item<double>(), 1 - 2, 1e-6);
      EXPECT_EQ(a.item<double>(), -0.5);
    });
  }
}

TEST(Scaling, GradientsThatAutogradPutsInOnePlaceStayApart) {
  for (const int64_t length : {1, 3}) {
    const at::Tensor a = at::zeros({2}).requires_grad_(), b = at::zeros({2}).requires_grad_();
    optim::SGD optimizer({a, b}, 1.0);
    Engine engine(optimizer, {.scaler = GradScaler::fixed(1024), .max_grad_norm = 1.0});
    engine.begin_step(Window::batch_mean(length));
    for (int64_t i = 0; i < length; ++i) engine.backward(((a.view({1, 2}) + b.view({1, 2})) * 2).sum());
    EXPECT_NEAR(engine.step().grad_norm, 4, 1e-6);
    EXPECT_TRUE(at::cat({a, b}).allclose(at::full({4}, -0.5)));
  }
}

TEST(Scaling, WeightsThatAreSetBetweenStepsAreKept) {
  const at::Tensor w = at::ones({2}, at::kBFloat16).requires_grad_();
  optim::SGD optimizer({w}, 0x1p-12);
  Engine engine(optimizer);
  const at::Tensor& master = engine.master_weights()[0];
  const auto set_and_step = [&](const at::Tensor& weights, float value) {
    const auto untouched = master[0].item<float>();
    weights[1].fill_(value);
    step_on(engine, w.sum());
    EXPECT_TRUE(master.equal(at::tensor({untouched - 0x1p-12F, value - 0x1p-12F}))) << master;
  };
  set_and_step(master.detach(), 4);
  set_and_step(w.detach(), 5);
  set_and_step(w.data(), 6);
  set_and_step(master.detach(), 7);
}

TEST(Scaling, TheFactorSavesAGradientThatFp16WouldLose) {
  for (const double scale : {1.0, 65536.0}) {
    const at::Tensor w = parameter(0, at::kHalf);
    optim::SGD optimizer({w}, 0x1p30);
    Engine engine(optimizer, {.scaler = GradScaler::fixed(scale)});
    step_on(engine, w.to(at::kFloat) * 0x1p-30);
    EXPECT_EQ(w.item<double>(), scale == 1 ? 0 : -1);
  }
}

TEST(Scaling, AnOverflowOnOneRankSkipsTheStepOnAll) {
  run_in_process(3, [](const Group& group) {
    const at::Tensor w = parameter(0, at::kHalf);
    optim::SGD optimizer({w}, optim::SGDOptions(1.0).momentum(0.5));
    Engine engine(optimizer, {.group = group,
                              .scaler = GradScaler::dynamic({.initial_scale = 3 * 256, .growth_interval = 2}),
                              .schedule = [](int64_t updates) { return updates + 1.0; }});
    std::vector<double> scales, weights;
    for (const bool overflow : {false, true, false, false, true}) {
      const StepResult result = step_on(engine, w.to(at::kFloat) * (overflow && group->getRank() == 1 ? 1000 : 1));
      EXPECT_EQ(result.skipped, overflow);
      EXPECT_TRUE(std::isfinite(result.loss));
      scales.push_back(engine.scaler().scale());
      weights.push_back(w.item<double>());
    }
    EXPECT_THAT(scales, testing::ElementsAre(768, 384, 384, 768, 384));
    // Momenta of 1, 1.5 and 1.75, at rates of 1, 2 and 3.
    EXPECT_THAT(weights, testing::ElementsAre(-1, -1, -4, -9.25, -9.25));
    EXPECT_EQ(engine.updates(), 3);
  });
}

// In bf16, a sum of equal terms stops growing at 256 of them, and 1 - 2^-10 is 1.
TEST(Scaling, ALongWindowAndSmallUpdatesAddUpInFp32) {
  const at::Tensor w = parameter(1, at::kBFloat16);
  optim::SGD optimizer({w}, 0x1p-10);
  {
    Engine engine(optimizer);
    engine.begin_step(Window::batch_mean(1024));
    for (int i = 0; i < 1024; ++i) engine.backward(w);
    const StepResult result = engine.step();
    EXPECT_EQ(result.loss, 1);
    EXPECT_EQ(result.grad_norm, 1);
    for (int i = 1; i < 16; ++i) step_on(engine, w);
  }
  EXPECT_EQ(w.item<double>(), 1 - 0x1p-6);
  EXPECT_TRUE(optimizer.param_groups()[0].params()[0].is_same(w));
}

TEST(Scaling, BadOptionsRaiseAndChangeNothing) {
  EXPECT_THAT([] { GradScaler::fixed(0); }, raises("must be positive and in the range of fp32, but is 0"));
  EXPECT_THAT([] { GradScaler::dynamic({.initial_scale = NAN}); }, raises("but is nan"));
  EXPECT_THAT([] { GradScaler::dynamic({.growth_factor = 1}); }, raises("growth_factor"));
  EXPECT_THAT([] { GradScaler::dynamic({.backoff_factor = 1}); }, raises("backoff_factor"));
  EXPECT_THAT([] { GradScaler::dynamic({.growth_interval = 0}); }, raises("growth_interval"));

  const at::Tensor w = parameter(1, at::kHalf);
  optim::SGD optimizer({w}, 1.0);
  optim::LBFGS lbfgs({w});
  EXPECT_THAT([&] { Engine(optimizer, {.max_grad_norm = -1}); }, raises("max_grad_norm must be positive, but is -1"));
  EXPECT_THAT([&] { Engine(optimizer, {.bucket_bytes = 0}); }, raises("bucket_bytes must be positive, but is 0"));
  EXPECT_THAT([&] { Engine{lbfgs}; }, raises("L-BFGS"));

  double factor = -1;
  Engine engine(optimizer, {.schedule = [&](int64_t) { return factor; }});
  EXPECT_THAT([&] { step_on(engine, w); }, raises("after 0 updates it gives -1"));
  factor = 0.5;
  engine.step();
  EXPECT_EQ(w.item<double>(), 0.5);
}

constexpr int kOptimizers = 5;

std::unique_ptr<optim::Optimizer> make_optimizer(int kind, const std::vector<at::Tensor>& parameters) {
  switch (kind) {
    case 0:
      return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(0.01).momentum(0.9));
    case 1:
      return std::make_unique<optim::Adam>(parameters, optim::AdamOptions(0.01).amsgrad(true));
    case 2:
      return std::make_unique<optim::AdamW>(parameters, 0.01);
    case 3:
      return std::make_unique<optim::RMSprop>(parameters, optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
    default:
      return std::make_unique<optim::Adagrad>(parameters, optim::AdagradOptions(0.01).initial_accumulator_value(0.1));
  }
}

TEST(Optimizers, TheMastersOfABf16ModelFollowThePlainOptimizerInFp32) {
  for (int kind = 0; kind < kOptimizers; ++kind) {
    const at::Tensor narrow = parameter(1, at::kBFloat16), wide = parameter(1);
    const auto optimizer = make_optimizer(kind, {narrow}), plain = make_optimizer(kind, {wide});
    Engine engine(*optimizer);
    for (const double slope : {3.0, -0.125, 17.0}) {
      step_on(engine, slope * narrow);
      plain->zero_grad();
      (slope * wide).backward();
      plain->step();
    }
    EXPECT_EQ(engine.master_weights()[0].item<float>(), wide.item<float>()) << "optimizer " << kind;
  }
}

TEST(Optimizers, StateFromBeforeTheEngineGoesOnInFp32) {
  for (int kind = 0; kind < kOptimizers; ++kind) {
    const at::Tensor w = parameter(1, at::kBFloat16);
    const auto optimizer = make_optimizer(kind, {w});
    w.backward();
    optimizer->step();
    Engine engine(*optimizer);
    step_on(engine, 3 * w);
    ASSERT_EQ(optimizer->state().size(), 1);
    torch::serialize::OutputArchive written;
    optimizer->state().begin()->second->serialize(written);
    std::stringstream bytes;
    written.save_to(bytes);
    torch::serialize::InputArchive state;
    state.load_from(bytes);
    int tensors = 0;
    for (const std::string& key : state.keys()) {
      c10::IValue value;
      state.read(key, value);
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      ++tensors;
      EXPECT_EQ(value.toTensor().scalar_type(), at::kFloat) << key << " of optimizer " << kind;
    }
    EXPECT_GT(tensors, 0);
  }
}

// A run that uses every kind of state. Its third step overflows.
struct Training {
  Training(int kind, Group group, double start = 1, int64_t width = 3)
      : narrow(at::full({width}, start, at::kHalf).requires_grad_()),
        wide(parameter(start)),
        buffer(at::full({}, start)),
        optimizer(make_optimizer(kind, {narrow, wide})),
        engine(*optimizer, {.group = std::move(group),
                            .scaler = GradScaler::dynamic({.initial_scale = 8, .growth_interval = 3}),
                            .schedule = [](int64_t updates) { return 1 / (updates + 1.0); },
                            .buffers = {buffer}}) {}

  std::vector<double> train(int first, int last) {
    std::vector<double> trace;
    for (int step = first; step < last; ++step) {
      const at::Tensor loss = (narrow.to(at::kFloat) * wide - buffer.add_(0.5)).square().sum();
      trace.push_back(step_on(engine, loss * (step == 2 ? 1e6 : 1)).loss);
      trace.push_back(engine.scaler().scale());
      for (const at::Tensor& master : engine.master_weights()) trace.push_back(master.sum().item<double>());
    }
    return trace;
  }

  at::Tensor narrow, wide, buffer;
  std::unique_ptr<optim::Optimizer> optimizer;
  Engine engine;
};

class Checkpoint : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::path(testing::TempDir()) / c10::str("isoloss-", std::random_device{}());
  const fs::path file_ = folder_ / "run.pt";
};

TEST_F(Checkpoint, AResumedRunEqualsAnUnbrokenOne) {
  for (int kind = 0; kind < kOptimizers; ++kind) {
    for (const int pause : {0, 4}) {
      run_in_process(2, [&](const Group& group) {
        Training unbroken(kind, group), resumed(kind, group, 2);
        unbroken.train(0, pause);
        unbroken.engine.save(file_);
        resumed.train(0, 2);
        resumed.engine.load(file_);
        EXPECT_EQ(resumed.train(pause, 9), unbroken.train(pause, 9)) << "optimizer " << kind << ", step " << pause;
      });
    }
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

// Release 0.1.0 wrote these, after the first four steps.
TEST_F(Checkpoint, ThoseOfTheFirstReleaseLoad) {
  for (const auto& [kind, name] : {std::pair{0, "sgd.pt"}, {2, "adamw.pt"}}) {
    Training unbroken(kind, {}), resumed(kind, {}, 2);
    unbroken.train(0, 4);
    resumed.engine.load(fs::path("../engine/released") / name);
    EXPECT_THAT(resumed.train(4, 9), testing::Pointwise(testing::DoubleNear(1e-3), unbroken.train(4, 9))) << name;
  }
}

TEST_F(Checkpoint, ABadFileRaisesOnEveryRankAndChangesNothing) {
  Training(2, {}).engine.save(file_);
  Training(1, {}).engine.save(folder_ / "adam");
  Training(2, {}, 1, 4).engine.save(folder_ / "wider");
  Training later(2, {});
  later.train(0, 1);
  later.engine.save(folder_ / "later");
  fs::copy(file_, folder_ / "cut");
  fs::resize_file(folder_ / "cut", fs::file_size(file_) / 2);

  run_in_process(2, [&](const Group& group) {
    const bool first = group->getRank() == 0;
    Training troubled(2, group), calm(2, group);
    troubled.train(0, 2);
    calm.train(0, 2);
    Engine& engine = troubled.engine;
    EXPECT_THAT([&] { engine.load(folder_ / "none"); }, raises("no such file"));
    EXPECT_THAT([&] { engine.load(folder_ / "adam"); }, raises("the file has torch::optim::AdamOptions"));
    EXPECT_THAT([&] { engine.load(folder_ / "wider"); }, raises("must be Half[3], but in the file it is Half[4]"));
    EXPECT_THAT([&] { engine.load(first ? file_ : folder_ / "cut"); }, raises(first ? "on rank 1" : "truncated"));
    EXPECT_THAT([&] { engine.load(first ? file_ : folder_ / "later"); }, raises("the same checkpoint"));
    EXPECT_THAT([&] { engine.save(folder_ / "none" / "run.pt"); }, raises(first ? "No such file" : "on rank 0"));
    EXPECT_EQ(troubled.train(2, 6), calm.train(2, 6));

    engine.begin_step(Window::batch_mean(1));
    EXPECT_THAT([&] { engine.save(file_); }, raises("save: the previous step must end"));
    EXPECT_THAT([&] { engine.load(file_); }, raises("load: the previous step must end"));
  });
}

TEST_F(Checkpoint, AFailedSaveKeepsTheOldFile) {
  struct Unsavable : optim::SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override { TORCH_CHECK(false, "cannot be saved"); }
  };
  Training run(0, {});
  run.engine.save(file_);
  Unsavable optimizer({parameter(1)}, 1.0);
  EXPECT_THAT([&] { Engine(optimizer).save(file_); }, raises("cannot be saved"));
  EXPECT_NO_THROW(run.engine.load(file_));

  fs::create_directory(folder_ / "taken");
  EXPECT_THAT([&] { run.engine.save(folder_ / "taken"); }, raises("Is a directory"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 2);
}

}  // namespace
}  // namespace isoloss::engine
