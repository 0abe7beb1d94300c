#pragma once

#include <string>

#include "isoloss/conformance/judge/judgement.h"
#include "isoloss/conformance/trace/trace.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// A property's result while its cases are still being run.
struct PendingResult {
  reports::Result result;
  bool settled = false;
  std::string declined;  // the subject's reason, if it turned down a case

  void settle(reports::Verdict verdict, const std::string& message);
  // Whether a run gave anything to judge. If not, this notes why.
  bool is_to_judge(const Trace& observed);
  // Counts a judged case. A failure settles the result as an error, which stands until it is confirmed.
  void count(const Judgement& judgement);
  // Settles it, once no more cases will come.
  void conclude();
};

// Of a subject that raised, died or hung.
reports::Symptom symptom_of_ending(const Trace& observed);

}  // namespace isoloss::conformance
