#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace isoloss::scorecard {

struct Plan {
  int seeds = 20;
  int64_t cases = 100'000;
  int first_seed = 1;
  int jobs = 2;
  bool every_property = false;
  std::string only = "*";
};

// A run is one planted fault on one seed.
struct Detection {
  int faults = 0;
  int runs = 0;
  int caught = 0;
  int catalogued_runs = 0;
  int named_rightly = 0;
  int named_wrongly = 0;
};

struct Alarms {
  int subjects = 0;
  std::array<int64_t, 3> cases{};  // by dtype
  int64_t discarded = 0;           // judgements
  int64_t judged = 0;
  int false_alarms = 0;
  int errors = 0;
  double nearest = 0;  // the largest error, as a share of its tolerance
};

// Both print a line for whatever falls short, as it happens.
Detection measure_detection(const Plan& plan);
Alarms measure_alarms(const Plan& plan);

}  // namespace isoloss::scorecard
