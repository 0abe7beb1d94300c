#include "isoloss/conformance/diagnosis/diagnose.h"

#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/conformance/diagnosis/divisors.h"
#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/reweighting.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/judges.h"

namespace isoloss::conformance {
namespace {

// No name is better than a wrong name.
std::vector<std::string> name_faults(const Inquiry& inquiry) {
  const bool is_wrong_value = inquiry.judgement.aspect == Aspect::kLoss || inquiry.judgement.aspect == Aspect::kUpdate;
  // With the wrong labels, no case comes out right, and so no other hypothesis can be tested.
  if (is_wrong_value && misaligns_labels(inquiry.experiments)) return {"labels-misaligned"};
  std::vector<std::string> faults = weighting_faults(inquiry);
  bool are_independent = faults.empty();
  for (const auto& family : {step_hypotheses(), precision_hypotheses(), optimizer_hypotheses(), scaling_hypotheses(),
                             pipeline_hypotheses()}) {
    for (const Hypothesis& hypothesis : family) {
      if (!hypothesis.holds(inquiry)) continue;
      are_independent = are_independent && hypothesis.is_independent;
      if (!faults.empty() && !are_independent) return {};
      faults.emplace_back(hypothesis.fault);
    }
  }
  return faults;
}

// Momentum mixes the steps' gradients, so a fault in their weights shows only without it.
std::vector<std::string> name_faults_without_momentum(const Inquiry& inquiry) {
  if (inquiry.c().momentum == 0 || inquiry.judgement.aspect != Aspect::kUpdate) return {};
  const Trial& plain = inquiry.run(inquiry.edited([](Case& c) { c.momentum = 0; }));
  if (plain.observed.status != Observation::Status::kCompleted || !judge_update(plain).fails()) return {};
  return weighting_faults({inquiry.experiments, inquiry.property, plain, judge_update(plain)});
}

}  // namespace

reports::Diagnosis diagnose(Inquiry inquiry) {
  // The loss is the sum of its terms, and says more than one of them.
  if (inquiry.judgement.value.starts_with("term/") && judge_loss(inquiry.trial).fails())
    inquiry.judgement = judge_loss(inquiry.trial);
  reports::Diagnosis diagnosis;
  try {
    diagnosis.divisors = measure_divisors(inquiry);
    if (diagnosis.divisors) diagnosis.measurement = describe(*diagnosis.divisors, inquiry.c());
    std::vector<std::string> faults = name_faults(inquiry);
    if (faults.empty()) faults = name_faults_without_momentum(inquiry);
    for (const std::string& id : faults) {
      const Fault& fault = fault_named(id);
      const auto& fixes = inquiry.experiments.lab().declaration().fixes;
      diagnosis.causes.push_back({id, fault.explanation, fault.fix + (fixes.contains(id) ? " " + fixes.at(id) : "")});
    }
  } catch (const OracleError& error) {
    diagnosis.measurement = std::string("The cause could not be sought: ") + error.what();
  }
  return diagnosis;
}

}  // namespace isoloss::conformance
