#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace isoloss::conformance {

// One term of one micro-batch, with all that faulty code might divide it by.
struct Place {
  double share = 0;         // as the faults so far have left it
  double weight = 1;        // of the term
  double other_weight = 1;  // of the other term, if there are two
  bool has_two_terms = false;
  bool is_second_term = false;
  double count = 0;        // in this micro-batch
  double rank_count = 0;   // in this rank's window
  double round_count = 0;  // in the micro-batches that the ranks have at the same time
  double step_count = 0;
  double other_step_count = 0;  // of the other term
  double leading_count = 0;     // in the micro-batches that a loader gives first, as many as a window has
  double first_labels = 0;      // in the step, which a count before the shift includes
  int index = 0;                // in the window
  int length = 0;               // of the window
  int accumulation_steps = 0;
  int rank = 0;
  int ranks = 0;
  double scale = 1;  // the fp16 factor
};

enum class Reach : uint8_t {
  kLog,       // the reported loss alone
  kUpdate,    // the update, and perhaps the reported loss too
  kAnywhere,  // either, or both
};

// A hypothesis that a fault gives micro-batches these shares. A fault may have several forms.
struct Weighting {
  const char* fault;
  Reach reach;
  std::function<double(const Place&)> share;
};

// In the order in which they compose: those that replace a divisor come before those that add a factor.
std::span<const Weighting> all_weightings();

}  // namespace isoloss::conformance
