#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "isoloss/reports/diff.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

struct Names {
  const char* id;
  const char* heading;
};

// By Change::Kind.
constexpr std::array<Names, 12> kNames{{{"new-failure", "New failures"},
                                        {"new-cause", "Failures with a new cause"},
                                        {"worse-failure", "Failures that have grown"},
                                        {"lost-coverage", "No longer exercised"},
                                        {"slower", "Slower"},
                                        {"cannot-tell", "Cannot be compared"},
                                        {"nearer-tolerance", "Nearer to their tolerance"},
                                        {"smaller-failure", "Failures that have shrunk"},
                                        {"fixed", "Fixed"},
                                        {"faster", "Faster"},
                                        {"new-coverage", "Newly exercised"},
                                        {"version", "Changed versions"}}};

const Names& names_of(const Change& change) { return kNames.at(static_cast<size_t>(change.kind)); }

size_t regressions(const std::vector<Change>& changes) {
  return std::ranges::count_if(changes, &Change::is_regression);
}

std::string verdict_on(const std::vector<Change>& changes) {
  if (exit_status(changes) == kNotChecked) return "cannot tell whether anything regressed";
  return regressions(changes) == 0 ? "no regression" : counted(regressions(changes), "regression");
}

// Each kind under its heading, with each of its causes once. People read this, so long lists are cut.
std::string sections(const std::vector<Change>& changes, const char* heading, const char* bullet,
                     std::string (*safe)(std::string_view)) {
  constexpr ptrdiff_t kMostListed = 100;
  std::string text;
  for (auto first = changes.begin(); first != changes.end();) {
    const auto last = std::find_if(first, changes.end(), [&](const Change& each) { return each.kind != first->kind; });
    text += fmt::format("{}{} ({})\n", heading, names_of(*first).heading, last - first);
    std::set<std::string> explained;
    std::string causes;
    for (auto change = first; change != last; ++change) {
      if (change - first < kMostListed) {
        text += bullet +
                safe(fmt::format("{}  {}: {} -> {}", change->subject, change->what, change->before,
                                 change->after.substr(0, change->after.find('\n')))) +
                "\n";
      }
      for (const Cause& cause : change->causes) {
        if (!explained.insert(cause.id).second) continue;
        causes += bullet + safe(fmt::format("Cause: {}. {} {}", cause.id, cause.explanation, cause.fix)) + "\n";
      }
    }
    if (last - first > kMostListed)
      text += fmt::format("{}and {} more; --json has all\n", bullet, last - first - kMostListed);
    text += causes + "\n";
    first = last;
  }
  return text;
}

}  // namespace

std::string diff_text(const std::vector<Change>& changes) {
  return sections(changes, "", "  ", plain_text) + verdict_on(changes) + "\n";
}

std::string diff_markdown(const std::vector<Change>& changes) {
  return fmt::format("## isoloss diff: {}\n\n{}", verdict_on(changes), sections(changes, "### ", "- ", markdown_code));
}

std::string diff_json(const std::vector<Change>& changes) {
  using Json = nlohmann::ordered_json;
  // A line for each change, which keeps a long list quick to write and to search.
  std::string text =
      fmt::format(R"({{"schema": "isoloss.diff/1", "regressions": {}, "changes": [)", regressions(changes));
  for (const Change& change : changes) {
    Json json;
    json["kind"] = names_of(change).id;
    json["regression"] = change.is_regression();
    json["subject"] = change.subject;
    json["what"] = change.what;
    json["before"] = change.before;
    json["after"] = change.after;
    json["faults"] = Json::array();
    for (const Cause& cause : change.causes) json["faults"].push_back(cause.id);
    text += (&change == changes.data() ? "\n " : ",\n ") + json.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return text + "\n]}\n";
}

}  // namespace isoloss::reports
