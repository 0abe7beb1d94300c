#pragma once

#include <functional>
#include <list>
#include <string>

#include "isoloss/conformance/diagnosis/inquiry.h"
#include "isoloss/conformance/settings.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

inline constexpr const char* kNotRepeated =
    "; but not in fresh processes, so the subject is not deterministic or keeps state between cases";

// Of the case on which a symptom's size is measured.
inline constexpr uint64_t kMeasuringSeed = 0;

// Of a subject that raised, died or hung.
reports::Symptom symptom_of_ending(const Observation& observed);

// Turns a failed trial into findings. Several properties usually fail on the same one, and share its further runs.
class Investigation {
 public:
  using Show = std::function<void(const std::string&)>;

  Investigation(Experiments& experiments, const Trial& first, const Settings& settings, Show show)
      : experiments_(experiments),
        lab_(experiments.lab()),
        first_(first),
        settings_(settings),
        show_(std::move(show)) {}

  // Shrinks the case, confirms the failure in fresh processes, seeks its cause, and writes the outcome into `result`.
  // That is an error if the subject differs from the reference in a way that accounts for the failure.
  void explain(const Property& property, reports::Result& result);

 private:
  bool fails_alike(const Property& property, const Trial& trial) const;
  bool varies(const Property& property, const Trial& fresh) const;
  reports::Symptom symptom_of(const Property& property, const Trial& failed);
  Case smallest(const Property& property);
  const Trial& fresh_trial(const Case& c);

  Experiments& experiments_;
  Lab& lab_;
  const Trial& first_;
  const Settings& settings_;
  Show show_;
  std::list<Trial> shrinking_;
  std::list<Trial> fresh_;
};

}  // namespace isoloss::conformance
