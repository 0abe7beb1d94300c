// Most faults only give micro-batches the wrong weights. Each hypothesis of weightings.cpp predicts those weights, and
// so the loss and the update. This file keeps the hypotheses that predict the counterexample, and then runs splits on
// which look-alikes differ.
#include "isoloss/conformance/diagnosis/hypotheses.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "isoloss/conformance/diagnosis/weightings.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {
namespace {

// Faults that act one after the other.
using Chain = std::vector<const Weighting*>;

// One step of one trial.
struct Evidence {
  const Trial* trial;
  size_t step;
  View view;
  std::vector<double> loss_sums;
  std::vector<Place> places;
};

Evidence evidence_of(const Trial& trial, size_t index, View view, TrialCache& trials) {
  const Case& c = trial.c;
  const Step& step = c.steps[index];
  const std::vector<Term>& terms = terms_of(c.objective);
  const std::vector<double> shares = flattened(right_shares(c, step));
  const int length = static_cast<int>(step.front().size());
  const auto first_labels =
      std::ranges::count_if(samples_in_order(step), [](const Sample& s) { return s.labels[0] != kNoTarget; });
  const bool is_own = trials.runner().own_reference() != nullptr;
  Evidence evidence{&trial, index, view,
                    is_own || view == View::kAlone ? trials.parts(trial, index, view).loss_sums
                                                   : flattened(trial.expected[index].exact.loss_sums)};
  for (size_t term = 0; term < terms.size(); ++term) {
    std::vector<double> counts;
    for (const MicroBatch* batch : micro_batches(step)) counts.push_back(count_of(c, term, *batch));
    if (is_own) counts = trials.parts(trial, index).counts;
    double other_count = 0;
    for (const MicroBatch* batch : micro_batches(step)) other_count += count_of(c, terms.size() - 1 - term, *batch);
    double leading_count = 0;
    for (int k = 0; k < length; ++k) leading_count += counts[(k % c.replicas() * length) + (k / c.replicas())];
    for (int i = 0; i < std::ssize(counts); ++i) {
      const auto window = counts.begin() + (i - (i % length));
      double round_count = 0;
      for (int k = i % length; k < std::ssize(counts); k += length) round_count += counts[k];
      evidence.places.push_back({.share = shares[evidence.places.size()],
                                 .weight = terms[term].weight,
                                 .other_weight = terms[terms.size() - 1 - term].weight,
                                 .has_two_terms = terms.size() == 2,
                                 .is_second_term = term == 1,
                                 .count = counts[i],
                                 .rank_count = std::reduce(window, window + length),
                                 .round_count = round_count,
                                 .step_count = std::reduce(counts.begin(), counts.end()),
                                 .other_step_count = other_count,
                                 .leading_count = leading_count,
                                 .first_labels = static_cast<double>(first_labels),
                                 .index = i % length,
                                 .length = length,
                                 .accumulation_steps = c.accumulation_steps,
                                 .rank = i / length,
                                 .ranks = c.replicas(),
                                 .scale = index > 0  ? trial.expected[index - 1].scale
                                          : c.scaler ? c.scaler->initial
                                                     : 1});
    }
  }
  return evidence;
}

std::vector<double> shares_under(const Chain& chain, const Evidence& evidence) {
  std::vector<double> shares;
  for (Place place : evidence.places) {
    for (const Weighting* weighting : chain) place.share = weighting->share(place);
    shares.push_back(place.share);
  }
  return shares;
}

bool predicts(const Chain& chain, const Evidence& evidence, Aspect aspect, TrialCache& trials) {
  const Trial& trial = *evidence.trial;
  const Expected& want = trial.expected[evidence.step];
  std::vector<double> shares = shares_under(chain, evidence);
  if (aspect == Aspect::kLoss) {
    const std::vector<double>& sums = evidence.loss_sums;
    const double loss = std::inner_product(shares.begin(), shares.end(), sums.begin(), 0.0);
    const double growth = std::max(1.0, std::abs(loss) / std::max(1.0, std::abs(want.exact.loss)));
    return std::abs(trial.observed.ranks[0][evidence.step].loss.value_or(NAN) - loss) <=
           2 * growth * want.loss_tolerance;
  }
  const Products& products = trials.parts(trial, evidence.step, evidence.view).products;
  const double clip = std::min(1.0, trial.c.max_grad_norm.value_or(INFINITY) * want.lr / products.norm_of(shares));
  for (double& share : shares) share *= clip;
  return products.distance_to(shares) <= update_tolerance(trial, evidence.step, products.norm_of(shares));
}

// The counterexample's settings on a split in which no two of the numbers that a fault might divide by are equal.
Case probe(const FailedTrial& failed, int replicas, int length, bool short_window, int index) {
  Case c = failed.c();
  const auto draw = [&] {
    Declaration declaration = failed.trials.runner().declaration();
    declaration.uniform_shapes = c.uniform_shapes;
    return draw_case(declaration, {.world_size = replicas,
                                   .accumulation_steps = length,
                                   .counts = Counts::kUneven,
                                   .objective = c.objective,
                                   .rows = 2});
  };
  c.steps = generate(draw, 0, "weighting", index).steps;
  c.accumulation_steps = length + (short_window ? 2 : 0);
  c.model.seed = index;
  c.model.overflows = false;
  c.max_grad_norm.reset();
  c.resume_after = 0;
  c.lr_decay = 1;
  // A small factor, so that an update which is divided by it still stands out from the rounding of the weights.
  if (c.scaler) c.scaler->initial = index % 2 == 0 ? 8 : 16;
  if (c.pipeline && index % 2 == 1) c.pipeline->cuts.clear();
  return c;
}

// The probes have several ranks or a short window only if the counterexample does, since the subject may have other
// faults there.
std::vector<Case> probes(const FailedTrial& failed) {
  const int most =
      failed.c().replicas() == 1 ? 1 : failed.trials.runner().declaration().max_world / failed.c().stages();
  std::vector<Case> cases{probe(failed, std::min(2, most), 5, false, 0),
                          probe(failed, std::min(3, most), most == 2 ? 3 : 2, false, 1)};
  if (has_short_window(failed.c())) cases.push_back(probe(failed, std::min(2, most), 3, true, 2));
  return cases;
}

// Two forms of one fault make no pair. Nor does a missing division with one too many, which is a single wrong divisor.
bool can_pair(std::string_view first, std::string_view second) {
  return first != second && (first != "not-divided" || second != "divided-twice");
}

// The shortest chains that predict all the evidence.
std::vector<Chain> explain(const std::vector<const Weighting*>& suspects,
                           const std::function<bool(const Chain&)>& fits) {
  if (fits({})) return {Chain{}};
  std::vector<Chain> chains;
  for (const Weighting* suspect : suspects) {
    if (fits({suspect})) chains.push_back({suspect});
  }
  if (!chains.empty()) return chains;
  for (auto first = suspects.begin(); first != suspects.end(); ++first) {
    for (auto second = first + 1; second != suspects.end(); ++second) {
      if (can_pair((*first)->fault, (*second)->fault) && fits({*first, *second})) chains.push_back({*first, *second});
    }
  }
  return chains;
}

bool give_same_shares(const Chain& one, const Chain& other, const Evidence& evidence) {
  const auto close = [](double a, double b) { return std::abs(a - b) <= 1e-9 * std::abs(a); };
  return std::ranges::equal(shares_under(one, evidence), shares_under(other, evidence), close);
}

// Those of the chain's faults without which the counterexample would look different, or all if each hides the others.
// A subject may have a fault that does not touch the counterexample. That is not its cause.
std::vector<std::string> active_faults(const Chain& chain, const Evidence& counterexample) {
  if (give_same_shares(chain, {}, counterexample)) return {};
  std::vector<std::string> faults;
  for (const Weighting* weighting : chain) {
    Chain others = chain;
    std::erase(others, weighting);
    if (!give_same_shares(chain, others, counterexample)) faults.emplace_back(weighting->fault);
  }
  if (faults.empty()) std::ranges::transform(chain, std::back_inserter(faults), &Weighting::fault);
  return faults;
}

// Whether the chain leaves all as it should be, except that the last term is some mean of the micro-batches' own
// losses.
bool only_averages(const Chain& chain, const Evidence& evidence) {
  const std::vector<double> shares = shares_under(chain, evidence);
  double surplus = 0;
  for (size_t i = 0; i < shares.size(); ++i) {
    const Place& place = evidence.places[i];
    const double more = (shares[i] - place.share) * place.count;
    if (place.has_two_terms && !place.is_second_term && std::abs(more) > 1e-9) return false;
    surplus += more;
  }
  return std::abs(surplus) <= 1e-9;
}

std::vector<std::string> faults_in(const FailedTrial& failed, View view) {
  const Case& c = failed.c();
  const Aspect aspect = failed.judgement.aspect;
  const auto step = static_cast<size_t>(failed.judgement.step);
  if ((aspect != Aspect::kLoss && aspect != Aspect::kUpdate) || c.evaluate) return {};
  const bool shows_gradient =
      !overflows(c, c.steps[step]) && (step == 0 || c.momentum == 0) && !judge_replicas(failed.trial).fails();
  if (aspect == Aspect::kUpdate && !shows_gradient) return {};

  std::vector<Evidence> evidence{evidence_of(failed.trial, step, view, failed.trials)};
  const auto fits = [&](Aspect of, size_t from = 0) {
    return [&, of, from](const Chain& chain) {
      return std::all_of(evidence.begin() + static_cast<ptrdiff_t>(from), evidence.end(),
                         [&](const Evidence& each) { return predicts(chain, each, of, failed.trials); });
    };
  };
  const auto suspects = [](const std::function<bool(const Weighting&)>& chosen) {
    std::vector<const Weighting*> found;
    for (const Weighting& weighting : all_weightings()) {
      if (chosen(weighting)) found.push_back(&weighting);
    }
    return found;
  };
  if (explain(suspects([](const Weighting&) { return true; }), fits(aspect)).empty()) return {};
  for (const Case& each : probes(failed)) {
    const Trial& trial = failed.run(each);
    if (!is_whole(trial) || (aspect == Aspect::kUpdate && judge_replicas(trial).fails())) return {};
    evidence.push_back(evidence_of(trial, 0, view, failed.trials));
  }

  const auto of_update = suspects([](const Weighting& weighting) { return weighting.reach != Reach::kLog; });
  std::vector<Chain> chains = explain(of_update, fits(Aspect::kUpdate, aspect == Aspect::kUpdate ? 0 : 1));
  if (aspect == Aspect::kLoss) {
    // A loss that is too large is `not-divided` if the update is too, and `loss-summed` otherwise.
    std::set<const Weighting*> in_update;
    for (const Chain& chain : chains) in_update.insert(chain.begin(), chain.end());
    chains = explain(suspects([&](const Weighting& w) { return in_update.contains(&w); }), fits(aspect));
    if (chains.empty()) {
      chains =
          explain(suspects([&](const Weighting& w) { return w.reach != Reach::kUpdate || in_update.contains(&w); }),
                  fits(aspect));
    }
  }

  std::set<std::vector<std::string>> answers;
  for (const Chain& chain : chains) {
    std::vector<std::string> faults = active_faults(chain, evidence.front());
    if (view == View::kAlone && only_averages(chain, evidence.front())) faults.clear();
    // Beside a second term that is scaled wrongly, that term's coupling is too slight to be called a cause.
    if (view == View::kAlone && (faults.empty() || terms_of(c.objective).size() == 1))
      faults.emplace_back("batch-coupled");
    answers.insert(faults);
  }
  return answers.size() == 1 ? *answers.begin() : std::vector<std::string>{};
}

}  // namespace

std::vector<std::string> weighting_faults(const FailedTrial& failed) {
  const std::vector<std::string> faults = faults_in(failed, View::kInStep);
  return faults.empty() && record_of(failed.c().objective).is_coupled ? faults_in(failed, View::kAlone) : faults;
}

}  // namespace isoloss::conformance
