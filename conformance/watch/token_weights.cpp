// Sorts a run's cross-entropies into terms, and judges each by the rule that its weights follow.
//
// Several cross-entropies in one pass may be chunks of one term, or heads with weights of their own. The trace does not
// say which, so the script is right if either reading makes it so.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "isoloss/conformance/watch/properties.h"
#include "isoloss/conformance/watch/sorting.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;

constexpr size_t kMostPoints = 400;

enum class Reading : uint8_t { kChunks, kHeads, kLines };

struct Term {
  Steps steps;
  Ruling ruling;
  double mass = 0;
};

double tolerance_of(const TokenLoss& loss) { return loss.is_16_bit ? 0x1p-6 : 1e-5; }

std::string why_unreadable(const FittedStep& step) {
  if (!step.is_fitted()) return step.problem;
  std::map<std::string, std::set<bool>> is_read;
  bool has_loss = false;
  for (size_t rank = 0; rank < step.ranks.size(); ++rank) {
    for (size_t i = step.discarded; i < step.ranks[rank]->passes.size(); ++i) {
      const Pass& pass = step.ranks[rank]->passes[i];
      const bool has_targets = std::ranges::any_of(pass.losses, [](const TokenLoss& loss) { return loss.targets > 0; });
      if (has_targets && (pass.gradient.entries.empty() || std::isnan(step.factors[rank][i]))) {
        return "a loss's gradient reaches the parameters only through a later call of backward";
      }
      const bool has_gradient = std::ranges::any_of(pass.gradient.entries, [](float entry) { return entry != 0; });
      if (has_gradient) is_read[pass.line].insert(!pass.losses.empty());
      has_loss |= has_targets;
    }
  }
  if (has_loss && std::ranges::all_of(is_read, [](const auto& line) { return line.second.size() == 1; })) return "";
  return "no cross-entropy showed in some backward pass: the loss is another, or is compiled or fused, or a pipeline "
         "splits that pass; `isoloss "
         "vary` compares the script with itself under other splits";
}

// Chunks that weigh their tokens alike are one micro-batch.
void add_share(TermStep& step, const Share& share) {
  Share* const last = step.shares.empty() || step.shares.back().pass != share.pass ? nullptr : &step.shares.back();
  const double apart = last != nullptr && last->count > 0 && share.count > 0
                           ? std::abs((share.loss.mass * last->count / (last->loss.mass * share.count)) - 1)
                           : 0;
  step.tolerance = std::max(
      step.tolerance, step.fit->tolerance + tolerance_of(share.loss) + (share.pass->is_total_16_bit ? 0x1p-7 : 0));
  if (last == nullptr || !(apart <= tolerance_of(share.loss))) return step.shares.push_back(share);
  for (const auto field : {&TokenLoss::positions, &TokenLoss::targets, &TokenLoss::mass, &TokenLoss::loss_sum,
                           &TokenLoss::own_sum, &TokenLoss::loss_error}) {
    last->loss.*field += share.loss.*field;
  }
  last->loss.spread = std::max(last->loss.spread, share.loss.spread);
  last->loss.sequences = 0;
  last->count += share.count;
}

// The largest comes first.
std::vector<Term> terms_of(const std::vector<FittedStep>& steps, Reading reading) {
  std::map<std::string, Term> by_key;
  for (const FittedStep& step : steps) {
    for (size_t rank = 0; rank < step.ranks.size() && why_unreadable(step).empty(); ++rank) {
      for (size_t i = step.discarded; i < step.ranks[rank]->passes.size(); ++i) {
        const Pass& pass = step.ranks[rank]->passes[i];
        for (const TokenLoss& loss : pass.losses) {
          Term& term =
              by_key[fmt::format("{} {} {}", loss.classes, reading == Reading::kHeads ? &loss - pass.losses.data() : 0,
                                 reading == Reading::kLines ? pass.line : "")];
          if (term.steps.empty() || term.steps.back().fit != &step) term.steps.push_back({&step});
          add_share(term.steps.back(), {static_cast<int>(rank), &pass, loss, step.factors[rank][i], loss.targets});
          if (loss.targets > 0) term.mass += std::abs(loss.mass * step.factors[rank][i]);
        }
      }
    }
  }
  std::vector<Term> terms;
  for (auto& [key, term] : by_key) {
    std::erase_if(term.steps, [](const TermStep& step) { return step.count() == 0 || !std::isfinite(step.count()); });
    if (!term.steps.empty() && !std::isnan(term.mass)) terms.push_back(std::move(term));
  }
  // Terms of one weight keep their order, whatever their rounding.
  sort_stably(terms, [](const Term& term) { return -std::round(100 * std::log(term.mass)); });
  return terms;
}

bool all_shares(const Steps& steps, const std::function<bool(const Share&)>& holds) {
  return std::ranges::all_of(steps, [&](const TermStep& step) {
    return std::ranges::all_of(step.shares, [&](const Share& share) { return share.count == 0 || holds(share); });
  });
}

// As a mean over tokens, and else as one over sequences.
void apply_rules(Term& term, Role role, const std::string& reduction) {
  const bool is_even =
      all_shares(term.steps, [](const Share& share) { return share.loss.spread <= tolerance_of(share.loss); });
  if (is_even && reduction != "sequence-mean") term.ruling = rule_of(term.steps, role, reduction);
  const bool is_spelt = reduction == "sequence-mean" ||
                        all_shares(term.steps, [](const Share& share) { return share.pass->by_sequence; });
  const auto has_means = [](const Share& share) {
    return share.loss.sequences > 0 && share.loss.sequence_spread <= tolerance_of(share.loss);
  };
  if (term.ruling.is_right() || (is_even && !is_spelt) || !all_shares(term.steps, has_means)) return;
  if (!reduction.empty() && reduction != "sequence-mean" && reduction != "batch-mean") return;
  Steps by_sequence = term.steps;
  for (TermStep& step : by_sequence) {
    for (Share& share : step.shares) share.count = share.loss.sequences, share.loss.own_sum = share.loss.sequence_sum;
  }
  Ruling ruling = rule_of(by_sequence, role, reduction);
  if (ruling.rule == "token-mean") ruling.rule = "sequence-mean";
  if (ruling.is_right() || term.ruling.faults.empty()) term = {by_sequence, ruling};
}

// Whether the cross-entropy is nearly all of what `backward` was called on.
bool is_the_loss(const Steps& steps) {
  return all_shares(steps, [](const Share& share) {
    double value = 0;
    for (const TokenLoss& loss : share.pass->losses)
      value += loss.targets > 0 ? loss.mass / loss.targets * loss.own_sum : 0;
    return !(std::abs((share.pass->total / value) - 1) > 0.1);
  });
}

bool has_unread_pass(const TermStep& step) {
  const std::vector<Pass>& passes = step.fit->ranks.front()->passes;
  return std::any_of(passes.data() + step.fit->discarded, passes.data() + passes.size(),
                     [](const Pass& pass) { return pass.losses.empty(); });
}

std::vector<Term> judged_terms(const Evidence& evidence, Reading reading) {
  std::vector<Term> terms = terms_of(evidence.steps, reading);
  for (Term& term : terms) {
    const bool is_alone =
        terms.size() == 1 && is_the_loss(term.steps) && std::ranges::none_of(term.steps, has_unread_pass);
    const bool is_main = &term == terms.data();
    apply_rules(term,
                is_alone  ? Role::kAlone
                : is_main ? Role::kMain
                          : Role::kSecond,
                is_main || evidence.reduction == "batch-mean" ? evidence.reduction : "");
  }
  return terms;
}

std::vector<Term> best_reading(const Evidence& evidence) {
  std::vector<Term> best = judged_terms(evidence, Reading::kChunks);
  if (best.empty()) return best;
  const auto is_split = [](const TermStep& step) {
    return std::ranges::adjacent_find(step.shares, {}, &Share::pass) != step.shares.end();
  };
  for (const Reading reading : {Reading::kHeads, Reading::kLines}) {
    const Ruling& ruling = best.front().ruling;
    const bool has_no_rule = !ruling.is_right() && ruling.faults.empty();
    if (ruling.is_right() ||
        !(reading == Reading::kHeads ? std::ranges::any_of(best.front().steps, is_split) : has_no_rule))
      continue;
    std::vector<Term> other = judged_terms(evidence, reading);
    if (other.size() <= best.size()) continue;
    const auto is_right = [](const Term& term) { return term.ruling.is_right(); };
    if (std::ranges::all_of(other, is_right) ||
        (has_no_rule && (is_right(other.front()) || !other.front().ruling.faults.empty())))
      best = std::move(other);
  }
  return best;
}

// Each micro-batch's weight over the one that it would have in a mean over the whole step.
std::vector<double> relative_weights(const TermStep& step) {
  std::vector<double> weights;
  for (const Share& share : step.shares) weights.push_back(share.count > 0 ? share.weight() * step.count() : 1);
  return weights;
}

Result wrong_weights(const Term& term, const std::vector<std::string>& faults) {
  const auto error_of = [](const TermStep& step) {
    double error = 0;
    for (const double weight : relative_weights(step)) error = std::max(error, std::abs(weight - 1));
    return error;
  };
  // The first step that shows it plainly.
  const double worst = error_of(std::ranges::max(term.steps, {}, error_of));
  const TermStep& step =
      *std::ranges::find_if(term.steps, [&](const TermStep& each) { return !(error_of(each) < worst / 2); });
  std::vector<double> counts;
  reports::Divisors divisors{.of = "update", .residual = step.fit->tolerance / 4, .fits = true};
  for (const Share& share : step.shares) {
    counts.push_back(share.count);
    divisors.observed.push_back(1 / share.weight());
    divisors.expected.push_back(step.count());
  }
  Result result = failed(
      "weights",
      fmt::format("step {}: in {} with {} targets, a token's weight is {} times the right one{}", step.fit->step(),
                  reports::counted(counts.size(), "micro-batch", "micro-batches") +
                      (step.fit->ranks.size() > 1 ? fmt::format(" on {} ranks", step.fit->ranks.size()) : ""),
                  numbers_in_words(counts), numbers_in_words(relative_weights(step)),
                  called_at(step.shares.back().pass->line)),
      faults);
  result.error = error_of(step);
  result.tolerance = step.tolerance;
  result.diagnosis->divisors = divisors;
  return result;
}

std::string rule_in_words(const Ruling& ruling) {
  static const std::map<std::string, std::string> kRules{
      {"token-mean", "a mean over all targets of the step"},
      {"batch-mean", "a mean of the micro-batches' means, as --reduction allows"},
      {"sequence-mean", "a mean over the step's sequences of each one's mean"},
      {"sum", "a sum over the step's targets"},
      {"constant", "a sum over a divisor that does not depend on the targets"}};
  const bool is_scaled = std::abs(ruling.scale - 1) > 1e-3 && ruling.rule != "constant";
  return "the loss is " + kRules.at(ruling.rule) + (is_scaled ? fmt::format(", times {:.4g}", ruling.scale) : "");
}

void note_unseen(Evidence& evidence, const Term& term) {
  const auto never = [&](const std::function<bool(const TermStep&)>& shows) {
    return std::ranges::none_of(term.steps, shows);
  };
  const auto is_uneven = [](const TermStep& step) {
    const auto [least, most] = std::ranges::minmax(step.shares, {}, &Share::count);
    return most.count - least.count > 4 * step.tolerance * most.count;
  };
  const bool is_unsplit = never([](const TermStep& step) { return step.length() > 1; });
  const auto add_if = [&](bool applies, const char* text) {
    if (applies) evidence.unseen.emplace_back(text);
  };
  add_if(is_unsplit, "a fault of accumulation, since each window had one micro-batch");
  add_if(evidence.job.ranks.size() == 1, evidence.parts.is_split() ? "a fault across replicas, since there was one"
                                                                   : "a fault across ranks, since there was one");
  add_if(term.steps.front().shares.size() > 1 && never(is_uneven),
         "a mean of means, since all micro-batches had as many targets");
  add_if(!is_unsplit && never([&](const TermStep& step) { return step.length() != term.steps.front().length(); }),
         "a fault of a short window, since none was short");
  add_if(term.ruling.is_size_unseen, "a gradient of the wrong size, since the script's own code clipped every step");
  add_if(!is_the_loss(term.steps), "a fault in the terms of the loss that are no cross-entropy");
}

// Each tensor rank has the whole loss. Whether their gradients then add up lies in the script's collectives.
bool may_add_up(const Evidence& evidence, const Term& term) {
  const int ranks = evidence.parts.tensor_ranks();
  return ranks > 1 && all_shares(term.steps, [](const Share& share) { return !share.loss.is_vocabulary_split; }) &&
         std::ranges::all_of(term.steps, [&](const TermStep& step) {
           return std::ranges::all_of(step.shares, [&](const Share& share) {
             return share.count == 0 || std::abs((share.weight() * step.count() * ranks) - 1) <= 2 * step.tolerance;
           });
         });
}

// Whether every weight is off by one factor that is both a window's length and the world size.
bool is_off_by_either_count(const Steps& steps) {
  return std::ranges::all_of(steps, [](const TermStep& step) {
    const auto is_off = [&](const Share& share) {
      const double weight = share.weight() * step.count();
      return share.count == 0 || std::abs((std::max(weight, 1 / weight) / step.length()) - 1) <= 2 * step.tolerance;
    };
    return step.length() > 1 && step.length() == std::ssize(step.fit->ranks) &&
           std::ranges::all_of(step.shares, is_off);
  });
}

Result verdict_on(Evidence& evidence, const std::vector<Term>& terms) {
  const Term& main = terms.front();
  if (!main.ruling.faults.empty() && may_add_up(evidence, main)) {
    evidence.main_term.clear();
    return declined(
        "several ranks have one loss, and each one's gradient is divided by their number; that is right only if those "
        "gradients add up in the script's own collectives");
  }
  if (!main.ruling.faults.empty()) {
    // A term that was left undivided outweighs the one that was divided.
    const auto is_whole = [](const Term& term) {
      return term.ruling.is_right() && std::abs(term.ruling.scale - 1) < 1e-2;
    };
    // A log that follows these weights has the same cause, and takes its name from here.
    if (std::ranges::any_of(terms, is_whole)) evidence.ruling.faults = {"aux-loss-scale"};
    Result result = wrong_weights(main, evidence.ruling.faults);
    if (is_off_by_either_count(main.steps))
      result.message += "; a window has as many micro-batches as there are ranks, so world-factor would look the same";
    return result;
  }
  if (!main.ruling.is_right() && evidence.reduction.empty()) {
    return declined(
        "the tokens' weights follow no rule that isoloss knows, as with class weights, advantages or a preference "
        "loss; "
        "`isoloss vary` compares the script with itself under other splits");
  }
  if (!main.ruling.is_right()) {
    Result result = wrong_weights(main, {});
    result.message = "the weights do not follow --reduction " + evidence.reduction + "; " + result.message;
    return result;
  }
  for (const Term& term : terms) {
    if (!term.ruling.faults.empty()) return wrong_weights(term, {"aux-loss-scale"});
  }
  note_unseen(evidence, main);
  return passed(main.steps.size(), rule_in_words(main.ruling));
}

}  // namespace

Result judge_token_weights(Evidence& evidence) {
  const std::vector<Term> terms = best_reading(evidence);
  if (terms.empty()) {
    const auto applied =
        std::ranges::find_if(evidence.steps, [](const FittedStep& step) { return !step.ranks.front()->is_skipped; });
    const std::string reason = why_unreadable(applied == evidence.steps.end() ? evidence.steps.back() : *applied);
    return declined(reason.empty() ? "the tokens' weights are not finite" : reason);
  }
  evidence.main_term = terms.front().steps;
  evidence.ruling = terms.front().ruling;
  Result result = verdict_on(evidence, terms);
  result.reduction = evidence.ruling.is_right() ? evidence.ruling.rule : evidence.reduction;
  result.cases = static_cast<int>(evidence.main_term.size());
  result.discarded = static_cast<int>(evidence.steps.size() - evidence.main_term.size());
  for (const TermStep& step : evidence.main_term) {
    const std::vector<double> weights = relative_weights(step);
    for (size_t i = 0; i < weights.size() && result.points.size() < kMostPoints; ++i) {
      const bool is_right = evidence.ruling.is_right();
      const double right =
          is_right ? evidence.ruling.scale * evidence.ruling.hypothesis.weights(step)[i] * step.count() : 1;
      if (step.shares[i].count > 0)
        result.points.push_back({step.fit->step(), step.shares[i].rank, right, weights[i],
                                 is_right || std::abs(weights[i] - 1) <= 2 * step.tolerance});
    }
  }
  return result;
}

}  // namespace isoloss::conformance
