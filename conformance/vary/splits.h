#pragma once

#include <string>
#include <vector>

namespace isoloss::conformance {

struct Split {
  int batch = 1;
  int accum = 1;
  int world = 1;

  std::string text() const;
  bool operator==(const Split&) const = default;
};

bool has_placeholder(const std::vector<std::string>& command, const std::string& name);

// The reference first, which splits the least. Then one sample for each micro-batch, a split between those, and several
// ranks, as far as the command's placeholders allow.
std::vector<Split> plan_splits(const std::vector<std::string>& command, int total, int max_world);

std::vector<std::string> filled(std::vector<std::string> command, const Split& split, const std::string& out);

}  // namespace isoloss::conformance
