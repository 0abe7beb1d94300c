#include "isoloss/conformance/diagnosis/diagnose.h"

#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/conformance/diagnosis/divisors.h"
#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/reweighting.h"
#include "isoloss/conformance/judges.h"

namespace isoloss::conformance {
namespace {

// No name is better than a wrong name.
std::vector<std::string> name_faults(const Inquiry& inquiry) {
  std::vector<std::string> faults = weighting_faults(inquiry);
  for (const auto& family : {step_hypotheses(), scaling_hypotheses(), pipeline_hypotheses()}) {
    for (const Hypothesis& hypothesis : family) {
      if (!hypothesis.holds(inquiry)) continue;
      if (!faults.empty()) return {};
      faults = {hypothesis.fault};
    }
  }
  return faults;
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
    for (const std::string& id : name_faults(inquiry)) {
      const Fault& fault = fault_named(id);
      diagnosis.causes.push_back({id, fault.explanation, fault.fix});
    }
  } catch (const OracleError& error) {
    diagnosis.measurement = std::string("The cause could not be sought: ") + error.what();
  }
  return diagnosis;
}

}  // namespace isoloss::conformance
