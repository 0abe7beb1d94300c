#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {

class TrialCache;

// The ways in which a subject trains otherwise than the reference even when nothing is split, and which neither a known
// fault nor a wrong divisor explains: another optimizer, objective or order of samples, say. Such a subject is not
// wrong, but the reference is no measure of it.
struct Differences {
  std::vector<std::string> sentences;  // what differs, and what to do about it
  bool in_loss = false;
  bool in_update = false;

  // Whether they would make a right subject fail in this way.
  bool account_for(const Judgement& failure) const;
  std::string message() const;
};

Differences find_differences(TrialCache& trials);

}  // namespace isoloss::conformance
