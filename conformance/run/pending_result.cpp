#include "isoloss/conformance/run/pending_result.h"

namespace isoloss::conformance {

using reports::Verdict;

void PendingResult::settle(Verdict verdict, const std::string& message) {
  result.verdict = verdict;
  result.message = message;
  settled = true;
}

bool PendingResult::is_to_judge(const Trace& observed) {
  if (observed.status == Trace::Status::kUnsupported) {
    declined = observed.message;
    return false;
  }
  if (observed.status == Trace::Status::kCompleted && !observed.message.empty()) declined = observed.message;
  if (observed.status != Trace::Status::kError) return true;
  result.details = observed.details;
  settle(Verdict::kError, observed.message);
  return false;
}

void PendingResult::count(const Judgement& judgement) {
  if (judgement.outcome == Judgement::Outcome::kInconclusive) {
    ++result.discarded;
    return;
  }
  ++result.cases;
  if (judgement.fails()) {
    settle(Verdict::kError, judgement.message + "; the run ended before that was confirmed");
  } else if (judgement.share_of_tolerance() * result.tolerance >= result.error) {
    result.error = judgement.error;
    result.tolerance = judgement.tolerance;
  }
}

void PendingResult::conclude() {
  if (settled) return;
  if (result.cases > 0) {
    settle(Verdict::kPass, "");
  } else if (!declined.empty()) {
    settle(Verdict::kUnsupported, declined);
  } else {
    settle(Verdict::kError, "no case could be judged: each was ill-conditioned or went wrong at an earlier step");
  }
}

reports::Symptom symptom_of_ending(const Trace& observed) {
  if (observed.status == Trace::Status::kHung) return {.kind = "hang"};
  constexpr std::string_view kRaised = " raised ";
  const size_t at = observed.message.find(kRaised);
  if (at == std::string::npos) return {.kind = "crash"};
  const std::string rest = observed.message.substr(at + kRaised.size());
  return {.kind = "raises " + rest.substr(0, rest.find_first_of(":; "))};
}

}  // namespace isoloss::conformance
