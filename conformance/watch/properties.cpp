#include "isoloss/conformance/watch/properties.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::counted;
using reports::Result;
using reports::Verdict;

Result judge_run(Evidence& evidence) {
  const Job& job = evidence.parts.whole();
  for (const RankTrace* rank : job.ranks) {
    if (!rank->fault.empty())
      return {.message = fmt::format("the probe switched itself off on rank {}: {}", rank->rank, rank->fault)};
  }
  if (!job.is_whole()) {
    return {.message = fmt::format(
                "only {} of the {} ranks left a trace here, so no token's weight can be judged; copy each node's "
                "folder of --out into one, and run `isoloss watch --from` on that. The traces must be of one run, "
                "and the nodes' clocks must agree",
                job.ranks.size(), job.first().world_size)};
  }
  if (evidence.steps.empty()) {
    return {
        .message =
            "the script called backward, but no step of a torch.optim.Optimizer was seen after it. The probe does not "
            "see weights that are updated by hand, in a compiled step or inside backward"};
  }
  std::set<int> watched;
  std::set<int> lengths;
  for (const FittedStep& step : evidence.steps) watched.insert(step.step()), lengths.insert(step.ranks.front()->length);
  const std::string windows = lengths.size() == 1
                                  ? counted(*lengths.begin(), "micro-batch", "micro-batches")
                                  : fmt::format("{} to {} micro-batches", *lengths.begin(), *lengths.rbegin());
  std::string ranks = counted(job.ranks.size(), "rank");
  if (const ModelParts& parts = evidence.parts; parts.is_split()) {
    const size_t replicas = evidence.job.ranks.size();
    ranks += fmt::format(": {} of {} with {}", counted(replicas, "replica"),
                         counted(job.ranks.size() / replicas / parts.tensor_ranks(), "stage"),
                         counted(parts.tensor_ranks(), "tensor rank"));
    evidence.unseen.emplace_back(parts.has_stages() ? "a gradient that goes wrong on an earlier stage"
                                                    : "a gradient that goes wrong between the tensor ranks");
  }
  return passed(watched.size(), fmt::format("watched {} of {}, each with {} on {}", watched.size(),
                                            counted(job.first().steps, "step"), windows, ranks));
}

constexpr auto kProperties = std::to_array<WatchProperty>({
    {kWatchRun, "the command ran, the probe saw all its ranks, and some step's token weights could be judged",
     judge_run},
    {"watch/gradient-path",
     "each micro-batch's gradient reaches the optimizer once, unscaled, and clipped at most once", judge_gradient_path},
    {"watch/token-weights", "the weight of a token does not depend on its micro-batch, its rank or the window's length",
     judge_token_weights},
    {"watch/logged-loss", "a logged loss is that of the whole step", judge_logged_loss},
    {"watch/replicas-agree", "after each step, all ranks hold the same weights", judge_replica_weights},
    {"watch/parts-agree", "tensor ranks keep their copies of a weight equal, and they and the stages clip by one norm",
     judge_model_parts},
    {"watch/samples-differ", "the ranks train on different samples", judge_samples},
    {"watch/labels-aligned", "each position of a causal model is taught the next token", judge_labels},
    {"watch/fp32-loss", "the loss is taken in fp32", judge_precision},
    {"watch/schedule", "the schedule advances neither inside a window nor on a skipped step", judge_schedule},
});

}  // namespace

std::span<const WatchProperty> watch_properties() { return kProperties; }

Result passed(size_t steps, const std::string& what_was_seen) {
  return {.verdict = Verdict::kPass, .cases = static_cast<int>(steps), .message = what_was_seen};
}

Result declined(const std::string& reason) { return {.verdict = Verdict::kUnsupported, .message = reason}; }

Result failed(const std::string& kind, const std::string& message, const std::vector<std::string>& faults) {
  Result result{.verdict = Verdict::kFail,
                .cases = 1,
                .message = message,
                .diagnosis = reports::Diagnosis{},
                .symptom = reports::Symptom{kind}};
  for (const std::string& id : faults)
    result.diagnosis->causes.push_back({id, fault_named(id).explanation, fault_named(id).fix});
  return result;
}

std::string numbers_in_words(std::vector<double> values) {
  constexpr size_t kMostListed = 12;
  const bool is_cut = values.size() > kMostListed;
  if (std::ranges::max(values) - std::ranges::min(values) <= 1e-3 * std::abs(values.front()) && values.size() > 1)
    return fmt::format("{:.{}g}", values.front(), values.front() >= 100 ? 7 : 4);
  std::vector<std::string> words;
  for (size_t i = 0; i < std::min(values.size(), kMostListed); ++i)
    words.push_back(fmt::format("{:.{}g}", std::abs(values[i]) < 1e-4 ? 0 : values[i], values[i] >= 100 ? 7 : 4));
  if (is_cut) words.emplace_back("so on");
  return reports::listed(words);
}

std::string called_at(const std::string& line) { return line.empty() ? "" : " (backward at " + line + ")"; }

JobVerdict judge_job(const Job& job, const std::string& reduction, const std::string& failure) {
  const ModelParts parts(job);
  Evidence evidence{parts, parts.replicas(), reduction, fit_steps(parts.replicas())};
  // A part's norm does not show whether the script's own code clips the whole.
  for (FittedStep& step : evidence.steps) {
    const auto is_clip = [](const Event& event) { return event.name == "clip"; };
    step.may_be_clipped |= parts.is_split() && std::ranges::none_of(step.ranks.front()->events, is_clip);
  }
  JobVerdict verdict{{job.first().script, job.first().versions}};
  for (const WatchProperty& property : kProperties) {
    const bool has_steps = !evidence.steps.empty() || verdict.results.empty();
    verdict.results.push_back(has_steps ? property.judge(evidence) : declined("no step was seen"));
    verdict.results.back().property = property.name;
  }
  Result& run = verdict.results.front();
  const Result& weights = *std::ranges::find(verdict.results, "watch/token-weights", &Result::property);
  const bool has_finding = std::ranges::any_of(verdict.results, reports::is_finding, &Result::verdict);
  if (!failure.empty()) {
    run.message = failure + (run.verdict == Verdict::kPass ? "; isoloss " : "; ") + run.message;
    run.verdict = Verdict::kError;
  } else if (run.verdict == Verdict::kPass && weights.verdict == Verdict::kUnsupported && !has_finding) {
    run.message = "no step's token weights could be judged: " + weights.message;
    run.verdict = Verdict::kError;
  }
  if (!evidence.unseen.empty())
    verdict.subject.notes.push_back(fmt::format("This run could not show {}.", fmt::join(evidence.unseen, "; nor ")));
  return verdict;
}

}  // namespace isoloss::conformance
