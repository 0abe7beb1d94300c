#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {
namespace {

// Gives nothing if two explanations fit, since a wrong name would mislead more than a missing one.
std::vector<std::string> with_hypotheses(const FailedTrial& failed, std::vector<std::string> faults,
                                         const std::vector<std::vector<Hypothesis>>& families) {
  bool are_independent = faults.empty();
  for (const auto& family : families) {
    for (const Hypothesis& hypothesis : family) {
      if (!hypothesis.holds(failed)) continue;
      are_independent = are_independent && hypothesis.is_independent;
      if (!faults.empty() && !are_independent) return {};
      faults.emplace_back(hypothesis.fault);
    }
  }
  return faults;
}

std::vector<std::string> name_faults(const FailedTrial& failed) {
  const bool is_wrong_value = failed.judgement.aspect == Aspect::kLoss || failed.judgement.aspect == Aspect::kUpdate;
  // With the wrong labels, no case comes out right, and so no other hypothesis can be tested.
  if (is_wrong_value && failed.trials.runner().own_reference() == nullptr && misaligns_labels(failed.trials))
    return {"labels-misaligned"};
  return with_hypotheses(
      failed, weighting_faults(failed),
      {step_hypotheses(), precision_hypotheses(), optimizer_hypotheses(), scaling_hypotheses(), pipeline_hypotheses()});
}

// Momentum mixes the steps' gradients, so a fault in their weights shows only without it.
std::vector<std::string> name_faults_without_momentum(const FailedTrial& failed) {
  if (failed.c().momentum == 0 || failed.judgement.aspect != Aspect::kUpdate) return {};
  const Trial& plain = failed.run(failed.edited([](Case& c) { c.momentum = 0; }));
  if (plain.observed.status != Trace::Status::kCompleted || !judge_update(plain).fails()) return {};
  return weighting_faults({failed.trials, failed.property, plain, judge_update(plain)});
}

void add_causes(reports::Diagnosis& diagnosis, const FailedTrial& failed, const std::vector<std::string>& faults) {
  const auto& fixes = failed.trials.runner().declaration().fixes;
  for (const std::string& id : faults) {
    const Fault& fault = fault_named(id);
    diagnosis.causes.push_back({id, fault.explanation, fault.fix + (fixes.contains(id) ? " " + fixes.at(id) : "")});
  }
}

void drop_axes(Case& c) { c.tensor = c.context = 1; }

// A failure that stays without the tensor and context axes is explained there, where all other hypotheses are at home.
reports::Diagnosis diagnose_on_mesh(const FailedTrial& failed) {
  const Trial& flat = failed.run(failed.edited(drop_axes));
  const Judgement judgement = judge(failed.property, flat);
  if (!judgement.fails()) {
    reports::Diagnosis diagnosis;
    add_causes(diagnosis, failed, with_hypotheses(failed, {}, {mesh_hypotheses()}));
    return diagnosis;
  }
  Property property = failed.property;
  property.scenario.draw = [&](const Declaration& declaration) {
    Case c = failed.property.scenario.draw(declaration);
    drop_axes(c);
    return c;
  };
  return diagnose({failed.trials, property, flat, judgement});
}

}  // namespace

reports::Diagnosis diagnose(FailedTrial failed) {
  // The loss is the sum of its terms, and says more than one of them.
  if (failed.judgement.value.starts_with("term/") && judge_loss(failed.trial).fails())
    failed.judgement = judge_loss(failed.trial);
  reports::Diagnosis diagnosis;
  try {
    if (failed.c().tensor * failed.c().context > 1) return diagnose_on_mesh(failed);
    diagnosis.divisors = measure_divisors(failed);
    if (diagnosis.divisors) diagnosis.measurement = describe(*diagnosis.divisors, failed.c());
    std::vector<std::string> faults = name_faults(failed);
    if (faults.empty()) faults = name_faults_without_momentum(failed);
    add_causes(diagnosis, failed, with_coupling(failed, faults));
  } catch (const OracleError& error) {
    diagnosis.measurement = std::string("The cause could not be sought: ") + error.what();
  }
  return diagnosis;
}

}  // namespace isoloss::conformance
