#include "isoloss/conformance/run/runner.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <limits>

#include "isoloss/subjects/in_process_engine.h"

namespace isoloss::conformance {
namespace {

using reports::Result;
using reports::Verdict;
using testing::HasSubstr;
using Tamper = std::function<void(const Case&, const RunOptions&, Trace&)>;

// The engine, with what it reports changed on the way out.
class Tampered : public Subject {
 public:
  explicit Tampered(Tamper tamper) : tamper_(std::move(tamper)) {}
  const Declaration& declaration() const override { return declaration_; }
  Trace run(const Case& c, const Weights& initial, const RunOptions& options) override {
    Trace observed = engine_.variants.front()->run(c, initial, options);
    tamper_(c, options, observed);
    return observed;
  }

 private:
  Declaration declaration_;
  LoadedSubject engine_ = subjects::load_in_process_engine();
  Tamper tamper_;
};

Result result_of(const std::string& property, Tamper tamper) {
  Tampered subject(std::move(tamper));
  ReferenceOracle oracle;
  const std::vector<Result> results =
      check(subject, oracle, {.suites = {property.substr(0, property.find('/'))}, .cases = 1});
  return *std::ranges::find(results, property, &Result::property);
}

void scale_losses(Trace& observed, double factor) {
  for (StepTrace& step : observed.ranks[0]) *step.loss *= factor;
}

TEST(Runner, JudgesLossAndUpdateSeparately) {
  const Tamper slightly_off = [](auto&, auto&, Trace& o) { scale_losses(o, 1.0001); };
  const Result loss = result_of("accumulation/equal-tokens-loss", slightly_off);
  EXPECT_EQ(loss.verdict, Verdict::kFail);
  EXPECT_EQ(loss.counterexample.value().summary, "1 micro-batch with 1 target, 1 rank");
  EXPECT_EQ(result_of("accumulation/equal-tokens-update", slightly_off).verdict, Verdict::kPass);
}

TEST(Runner, NanNeverComparesEqual) {
  const Tamper poison = [](auto&, auto&, Trace& o) {
    for (auto& rank : o.ranks) rank.back().weights.begin()->second[0] = std::numeric_limits<double>::quiet_NaN();
  };
  EXPECT_EQ(result_of("world/equal-tokens-update", poison).verdict, Verdict::kFail);
  EXPECT_EQ(result_of("world/replicas-agree", poison).verdict, Verdict::kFail);
}

TEST(Runner, JudgesTheWeightsOfEveryRank) {
  const Result result = result_of("world/equal-tokens-update", [](auto&, auto&, Trace& o) {
    if (o.ranks.size() > 1) o.ranks.back().back().weights.begin()->second[0] += 1e-3;
  });
  EXPECT_THAT(result.message, HasSubstr("on rank 1"));
}

TEST(Runner, AMissingStepFailsButReplicasStillAgree) {
  const Tamper drop = [](const Case& c, auto&, Trace& o) {
    for (auto& rank : o.ranks) rank.resize(std::min<size_t>(1, c.steps.size()));
  };
  EXPECT_THAT(result_of("world/several-steps-loss", drop).message, HasSubstr("1 step reported on rank 0, expected 2"));
  EXPECT_EQ(result_of("world/replicas-agree", drop).verdict, Verdict::kPass);
}

TEST(Runner, AFailureThatFreshProcessesDoNotShowIsNoFinding) {
  const Result result = result_of("accumulation/equal-tokens-loss", [](auto&, const RunOptions& options, Trace& o) {
    if (!options.fresh) scale_losses(o, 2);
  });
  EXPECT_EQ(result.verdict, Verdict::kError);
  EXPECT_THAT(result.message, HasSubstr("not deterministic"));
}

TEST(Runner, APropertyThatNoCaseExercisedCannotPass) {
  const Result result = result_of("accumulation/short-window-loss", [](const Case& c, auto&, Trace& o) {
    if (has_short_window(c)) o = {.status = Trace::Status::kUnsupported, .message = "full windows only"};
  });
  EXPECT_EQ(result.verdict, Verdict::kUnsupported);
  EXPECT_EQ(result.message, "full windows only");
}

TEST(Runner, PrecisionFailsWithoutTheFp32Loss) {
  const LoadedSubject engine = subjects::load_in_process_engine(/*compute_fp32_loss=*/false);
  ReferenceOracle oracle;
  for (const Result& result : check(*engine.variants.front(), oracle, {.suites = {"precision"}})) {
    if (result.property.ends_with("-loss")) {
      EXPECT_EQ(result.verdict, Verdict::kFail) << result.property;
    }
  }
}

}  // namespace
}  // namespace isoloss::conformance
