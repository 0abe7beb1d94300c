#include "isoloss/conformance/vary/splits.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace isoloss::conformance {
namespace {

int least_factor(int number) {
  int factor = std::min(2, number);
  while (number % factor != 0) ++factor;
  return factor;
}

}  // namespace

std::string Split::text() const {
  return fmt::format("batch {} x accum {}{}", batch, accum, world > 1 ? fmt::format(" x world {}", world) : "");
}

bool has_placeholder(const std::vector<std::string>& command, const std::string& name) {
  return std::ranges::any_of(command, [&](const auto& word) { return word.find("{" + name + "}") != word.npos; });
}

std::vector<Split> plan_splits(const std::vector<std::string>& command, int total, int max_world) {
  const auto has = [&](const char* name) { return has_placeholder(command, name); };
  // A script may work out the accumulation count from the other numbers.
  const bool accumulates = has("accum") || (has("batch") && (has("total") || !has("world")));
  std::vector<Split> splits{{total, 1, 1}};
  const auto add = [&](int batch, int world) {
    const Split split{batch, total / batch / world, world};
    if (std::ranges::count(splits, split) == 0) splits.push_back(split);
  };
  if (accumulates) add(1, 1), add(least_factor(total), 1);
  for (int world = has("world") ? std::min(max_world, total) : 1; world > 1; --world) {
    if (total % world != 0) continue;
    add(accumulates ? least_factor(total / world) : total / world, world);
    break;
  }
  return splits;
}

std::vector<std::string> filled(std::vector<std::string> command, const Split& split, const std::string& out) {
  const std::map<std::string, std::string> values{{"{batch}", std::to_string(split.batch)},
                                                  {"{accum}", std::to_string(split.accum)},
                                                  {"{world}", std::to_string(split.world)},
                                                  {"{total}", std::to_string(split.batch * split.accum * split.world)},
                                                  {"{out}", out}};
  for (std::string& word : command) {
    for (size_t at = word.size(); at-- > 0;) {
      const auto value = word[at] == '{' ? values.find(word.substr(at, word.find('}', at) - at + 1)) : values.end();
      if (value != values.end()) word.replace(at, value->first.size(), value->second);
    }
  }
  return command;
}

}  // namespace isoloss::conformance
