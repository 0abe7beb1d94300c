#include "isoloss/conformance/judge/loss_function.h"

#include "isoloss/conformance/subject/message.h"

namespace isoloss::conformance {
namespace {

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
