#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/judgement.h"
#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// How many of the usual number of cases a scenario needs.
enum class Effort : uint8_t {
  kFull,
  kHalf,    // it varies one thing that any of its cases shows
  kSingle,  // its cases are large, or all alike
};

// A kind of case. The declaration that its functions get has the user's limits applied.
struct Scenario {
  std::string name;
  // Why a subject cannot be given such cases, if so.
  std::function<std::optional<std::string>(const Declaration&)> lacks;
  // Draws one, with the functions of draw.h.
  std::function<Case(const Declaration&)> draw;
  // Whether a case is of this kind, whichever scenario of the suite drew it.
  std::function<bool(const Case&)> covers;
  Effort effort = Effort::kFull;
  // The declared features or losses that it is there to exercise.
  std::vector<std::string> exercises;
  // It exchanges no cases with other scenarios, so `covers` only says how far one may shrink.
  bool is_apart = false;
  // Its cases have a step without a target, which no other scenario gives a subject unasked.
  bool has_empty_steps = false;

  // Whether the case is of this kind, and the subject may be given it.
  bool accepts(const Declaration& declaration, const Case& c) const;
};

// A scenario's case as the subject gets it.
struct Drawn {
  Case c;
  int choices;  // how many cases it takes to try all that the scenario chooses in turn
};
Drawn draw_from(const Scenario& scenario, const Declaration& declaration, uint64_t seed, int index);

// What must hold for every case of a scenario.
struct Property {
  std::string name;  // suite/name
  std::string claim;
  Scenario scenario;
  std::function<Judgement(const Trial&)> judge;
  // Otherwise a subject that raises, dies or hangs fails without a call of `judge`.
  bool judges_failures = false;
};

}  // namespace isoloss::conformance
