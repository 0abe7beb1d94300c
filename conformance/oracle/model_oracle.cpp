#include "isoloss/conformance/oracle/model_oracle.h"

#include <iterator>
#include <sstream>

namespace isoloss::conformance {
namespace {

// Real weights may have to be downloaded.
constexpr Seconds kPrepareTimeout{1800};

Case without_data(const std::string& model) { return {.model = {.name = model}, .steps = {Step(1)}}; }

}  // namespace

ModelOracle::ModelOracle(std::vector<std::string> command, const ModelSource& source, Seconds timeout)
    : worker_(std::move(command), {.subject = "oracle", .models = source}), timeout_(timeout) {}

StepTrace ModelOracle::answer(const Case& c, const Weights& weights, const Task& task) {
  Trace observed = worker_.run("", c, weights, {.timeout = timeout_}, task);
  if (observed.status != Trace::Status::kCompleted) throw OracleError("the reference failed: " + observed.message);
  return std::move(observed.ranks.at(0).at(0));
}

std::vector<std::string> ModelOracle::architectures() {
  std::istringstream words(answer(without_data(""), {}, {.name = "list"}).text("models"));
  return {std::istream_iterator<std::string>(words), {}};
}

ModelOracle::Prepared ModelOracle::prepare(const std::string& name, const std::string& style) {
  style_ = style;
  Prepared prepared{worker_.run("", without_data(name), {}, {.timeout = kPrepareTimeout}, {"prepare", style}), {name}};
  if (prepared.observed.status == Trace::Status::kCompleted) {
    const StepTrace& reply = prepared.observed.ranks.at(0).at(0);
    initial_ = reply.weights;
    prepared.model.is_sampled = !reply.numbers("sampled").empty();
    prepared.note = reply.text("note");
    prepared.model.objective = reply.text("objective");
  }
  return prepared;
}

Evaluation ModelOracle::evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                                 Arithmetic arithmetic) {
  // As one window of one rank.
  Case unsplit = c;
  unsplit.steps = {Step(1)};
  for (const MicroBatch* batch : micro_batches(step)) unsplit.steps[0][0].push_back(*batch);
  StepTrace reply = answer(unsplit, weights, {arithmetic == Arithmetic::kExact ? "exact" : "rounded", style_, shares});
  PerMicroBatch sums;
  for (const Term& term : terms_of(c.objective)) {
    if (sums.emplace_back(reply.numbers("loss_sums/" + term.name)).size() != shares.front().size())
      throw OracleError("the reference gave no loss for each micro-batch");
  }
  return {weighted_sum(shares, sums), sums, std::move(reply.weights)};
}

}  // namespace isoloss::conformance
