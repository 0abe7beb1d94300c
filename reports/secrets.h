#pragma once

#include <string>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// Values that must reach no file: those of environment variables and KEY=VALUE arguments whose names suggest a secret.
// A subject may well put one into an exception or its log.
class Secrets {
 public:
  explicit Secrets(const std::vector<std::string>& arguments);

  void hide(std::string& text) const;
  void hide(Result& result) const;
  void hide(Report& report) const;

 private:
  void consider(const std::string& assignment);

  std::vector<std::string> values_;
};

}  // namespace isoloss::reports
