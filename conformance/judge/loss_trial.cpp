#include "isoloss/conformance/judge/loss_trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/conformance/subject/message.h"

namespace isoloss::conformance {
namespace {

double last_place(double value, Dtype dtype) {
  constexpr std::array kEpsilon{0x1p-23, 0x1p-7, 0x1p-10};
  const double smallest_normal = dtype == Dtype::kFp16 ? 0x1p-14 : 0x1p-126;
  return std::ldexp(kEpsilon.at(static_cast<size_t>(dtype)), std::ilogb(std::max(std::abs(value), smallest_normal)));
}

// How far fp32 arithmetic may move a logsumexp, and so, in proportion, a probability. A plain fp32 sum over eight lanes
// also loses the terms that lie below half a unit of its total.
double rounding(const LossTrial& trial, double loss, bool strict) {
  return 1e-6 * std::max({1.0, std::abs(loss), trial.exact.largest_logit}) + (strict ? 0 : trial.c.vocab * 0x1p-28);
}

Judgement about(const char* value) { return {.aspect = Aspect::kValue, .value = value}; }

Judgement broken(const char* value, const std::string& message) {
  return {.outcome = Judgement::Outcome::kFails, .message = message, .aspect = Aspect::kValue, .value = value};
}

// Written so that NaN fails.
void compare(Judgement& worst, int64_t index, double expected, double observed, double tolerance) {
  const double error = std::abs(observed - expected);
  if (worst.fails() || (worst.expected && error * worst.tolerance <= worst.error * tolerance)) return;
  if (!(error <= tolerance)) worst.outcome = Judgement::Outcome::kFails;
  worst.index = index;
  worst.expected = expected;
  worst.observed = observed;
  worst.error = error;
  worst.tolerance = tolerance;
}

Judgement judge_loss(const LossTrial& trial, bool strict) {
  const std::vector<double>& expected = trial.exact.loss;
  Judgement worst = about("loss");
  const int summed = trial.c.reduction == "sum" ? std::max(1, trial.c.targets()) : 1;
  // The errors of a running fp32 sum over the rows add up like a random walk.
  const double of_sum = strict || trial.c.rows <= kFewRows ? 0 : std::sqrt(trial.c.rows) * 0x1p-24;
  for (const std::vector<StepTrace>& rank : trial.observed.ranks) {
    const std::vector<double> observed = rank.front().numbers("loss");
    if (observed.size() != expected.size()) {
      return broken("call", fmt::format("the loss has {} numbers, expected {}", observed.size(), expected.size()));
    }
    for (size_t i = 0; i < expected.size(); ++i) {
      compare(worst, static_cast<int64_t>(i), expected[i], observed[i],
              (summed * rounding(trial, expected[i] / summed, strict)) + (of_sum * std::abs(expected[i])));
    }
  }
  if (worst.expected) worst.message = fmt::format("loss {:.8g}, expected {:.8g}", *worst.observed, *worst.expected);
  return worst;
}

Judgement judge_gradient(const LossTrial& trial, bool strict) {
  const auto& [c, observed, exact] = trial;
  const double relative = 2 * rounding(trial, 0, strict);
  const double negligible = 1e-9 * std::abs(c.upstream) / exact.divisor;
  Judgement worst = about("gradient");
  int64_t first_column = 0;
  for (const std::vector<StepTrace>& rank : observed.ranks) {
    const std::vector<double>& gradient = rank.front().weights.at("gradient");
    const int64_t width = std::ssize(gradient) / c.rows;
    for (int64_t i = 0; i < std::ssize(gradient); ++i) {
      const int64_t at = (i / width * c.vocab) + first_column + (i % width);
      // Others may round twice, and may round the two parts before they subtract them.
      const double places = strict ? last_place(exact.gradient[at], c.dtype)
                                   : 2 * last_place(std::max(exact.of_softmax[at], exact.of_labels[at]), c.dtype);
      compare(worst, at, exact.gradient[at], gradient[i],
              places + (relative * exact.of_softmax[at]) + (1e-6 * exact.of_labels[at]) + negligible);
    }
    first_column += width;
  }
  worst.message = fmt::format("gradient[{}, {}] is {:.6g}, expected {:.6g}", worst.index / c.vocab,
                              worst.index % c.vocab, *worst.observed, *worst.expected);
  return worst;
}

Judgement judge_inputs(const LossTrial& trial) {
  for (const std::vector<StepTrace>& rank : trial.observed.ranks) {
    const std::string changed = rank.front().text("changed");
    if (!changed.empty()) return broken("inputs", changed);
  }
  return {};
}

using Json = nlohmann::json;

Json request(const char* op, const LossCase& c) {
  Json json{{"protocol", kProtocolVersion}, {"op", op}, {"variant", ""}, {"case", Json::parse(case_to_json(c))}};
  json["case"]["world_size"] = c.shards;
  return json;
}

bool has_every_gradient(const LossTrial& trial) {
  size_t values = 0;
  for (const std::vector<StepTrace>& rank : trial.observed.ranks) {
    if (rank.size() != 1 || !rank.front().weights.contains("gradient")) return false;
    const size_t size = rank.front().weights.at("gradient").size();
    if (size % trial.c.rows != 0) return false;
    values += size;
  }
  return values == static_cast<size_t>(trial.c.rows) * trial.c.vocab;
}

}  // namespace

Judgement judge(const LossTrial& trial, LossAspect aspect, bool strict) {
  if (trial.observed.status != Trace::Status::kCompleted) return broken("call", trial.observed.message);
  if (aspect == LossAspect::kInputs) return judge_inputs(trial);
  if (aspect == LossAspect::kGradient) return judge_gradient(trial, strict);
  Judgement loss = judge_loss(trial, strict);
  if (aspect == LossAspect::kLoss || loss.fails()) return loss;
  Judgement gradient = judge_gradient(trial, strict);
  return gradient.fails() || gradient.error * loss.tolerance >= loss.error * gradient.tolerance ? gradient : loss;
}

LossTrial LossFunction::run(const LossCase& c, RunMode mode) {
  if (c.shards > most_ranks()) return {c, {Trace::Status::kUnsupported, "each shard needs a GPU of its own"}};
  LossTrial trial = limit_.apply(mode, [&](const RunOptions& options) {
    Json json = request("run", c);
    json["timeout"] = options.timeout.count();
    json["fresh"] = options.fresh;
    return LossTrial{c, worker_.run(pack(json), c.shards, options.timeout)};
  });
  if (trial.observed.status != Trace::Status::kCompleted) return trial;
  if (!has_every_gradient(trial)) throw ProtocolError("the worker sent no gradient for each logit");
  trial.exact = exact_loss(c, trial.observed.ranks.front().front().weights);
  return trial;
}

std::string LossFunction::script(const LossCase& c, const Judgement& judgement) {
  Json json = request("repro", c);
  json["failure"] = {
      {"quantity", judgement.quantity()}, {"index", judgement.index}, {"tolerance", judgement.tolerance}};
  return worker_.script(pack(json)).value_or("");
}

}  // namespace isoloss::conformance
