#include "isoloss/reports/html/plots.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostPlots = 60;

struct Dot {
  int x;  // from 1
  double y;
  const char* style;
  std::string text;
};

// The range spans at least 1% either way of `middle`, so that rounding does not look like a fault.
Json panel(const std::vector<Dot>& dots, double middle, const std::string& axis, bool marks_middle = true) {
  const auto is_finite = [](double value) { return std::abs(value) < 1e30; };
  double low = middle - (0.01 * std::abs(middle));
  double high = middle == 0 ? 1 : middle + (0.01 * std::abs(middle));
  int most = 2;
  for (const Dot& dot : dots) {
    most = std::max(most, dot.x);
    if (is_finite(dot.y)) low = std::min(low, dot.y), high = std::max(high, dot.y);
  }
  const auto x = [&](double value) { return 58 + (220 * (value - 1) / (most - 1)); };
  const auto y = [&](double value) { return is_finite(value) ? 122 - (110 * (value - low) / (high - low)) : 12; };

  Json panel{{"axis", axis}};
  for (const double level : {low, high, middle}) {
    if (level != middle && std::abs(y(level) - y(middle)) < 12) continue;
    panel["rules"].push_back({{"class", level == middle && marks_middle ? "right" : "rule"},
                              {"y", y(level)},
                              {"text", fmt::format("{:.4g}", level)}});
  }
  for (int64_t tick = 1; tick <= most; tick += (most + int64_t{7}) / 8) {
    panel["ticks"].push_back({{"x", x(static_cast<double>(tick))}, {"text", tick}});
  }
  for (const Dot& dot : dots)
    panel["dots"].push_back({{"class", dot.style}, {"x", x(dot.x)}, {"y", y(dot.y)}, {"text", dot.text}});
  return panel;
}

// Each observed value stands beside the right one.
Json step_panel(const Result& result) {
  const bool is_log = result.property.ends_with("loss");
  std::vector<Dot> dots;
  for (const StepPoint& point : result.points) {
    const int x = static_cast<int>(dots.size() / 2) + 1;
    const std::string text = fmt::format("step {}, rank {}: {:.7g}, where {:.7g} is right", point.step, point.rank,
                                         point.observed, point.expected);
    dots.push_back({x, point.expected, "due", text});
    dots.push_back({x, point.observed, point.holds ? "pass" : "fail", text});
  }
  return panel(dots, is_log ? result.points.front().expected : 1,
               is_log ? "each logged loss" : "each micro-batch's weight", !is_log);
}

void add_layer_panels(const Result& result, Json& panels) {
  std::map<std::string, std::vector<Dot>> by_split;
  for (const LayerPoint& point : result.layers) {
    std::vector<Dot>& dots = by_split[point.split];
    dots.push_back({static_cast<int>(dots.size()) + 1, 100 * point.difference, point.holds ? "pass" : "fail",
                    fmt::format("{}: off by {}", point.layer, percent(point.difference))});
  }
  for (const auto& [split, dots] : by_split) panels.push_back(panel(dots, 0, "% off by layer, " + split));
}

Json loss_panels(const Group& variant) {
  Json panels;
  for (const bool by_ranks : {false, true}) {
    std::vector<Dot> dots;
    for (const Result* result : variant) {
      if ((suite_of(*result) == "world") != by_ranks) continue;
      for (const LossPoint& point : result->losses) {
        dots.push_back({by_ranks ? point.world_size : point.accumulation_steps, point.observed / point.expected,
                        point.holds ? "pass" : "fail",
                        fmt::format("{} on {}: reported {:.7g}, expected {:.7g}",
                                    counted(point.accumulation_steps, "micro-batch", "micro-batches"),
                                    counted(point.world_size, "rank"), point.observed, point.expected)});
      }
    }
    if (!dots.empty()) panels.push_back(panel(dots, 1, by_ranks ? "world size" : "accumulation steps"));
  }
  for (const Result* result : variant) {
    if (!result->points.empty()) panels.push_back(step_panel(*result));
    add_layer_panels(*result, panels);
  }
  return panels;
}

}  // namespace

Json plots_of(const Report& report) {
  Json plots;
  for (const Group& variant : group_by(all_of(report.results), title_of)) {
    const Json panels = loss_panels(variant);
    if (panels.empty()) continue;
    if (plots.size() == kMostPlots) return plots.push_back({{"title", "Further plots are left out."}}), plots;
    plots.push_back({{"title", title_of(*variant.front())}, {"panels", panels}});
  }
  return plots;
}

}  // namespace isoloss::reports
