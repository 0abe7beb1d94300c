#include "isoloss/reports/html/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/markup.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

constexpr double kLeft = 48;
constexpr double kRight = 288;
constexpr double kTop = 12;
constexpr double kBottom = 122;

double ratio_of(const LossPoint& point) { return point.observed / point.expected; }

std::string panel(const std::vector<LossPoint>& points, int LossPoint::* along, const char* label) {
  if (points.empty()) return "";
  // At least 1% either way, so that rounding does not look like a fault.
  double low = 0.99;
  double high = 1.01;
  int most = 2;
  for (const LossPoint& point : points) {
    most = std::max(most, point.*along);
    if (std::abs(ratio_of(point)) < 1e30) low = std::min(low, ratio_of(point)), high = std::max(high, ratio_of(point));
  }
  const auto x = [&](double value) { return kLeft + 10 + (kRight - kLeft - 20) * (value - 1) / (most - 1); };
  const auto y = [&](double ratio) { return kBottom - (kBottom - kTop) * (ratio - low) / (high - low); };

  std::string svg = fmt::format(R"(<svg viewBox="0 0 300 162" role="img" aria-label="Loss by {}">)", label);
  for (const double ratio : {low, high, 1.0}) {
    if (ratio != 1 && std::abs(y(ratio) - y(1)) < 12) continue;
    svg += fmt::format(R"(<path class="{}" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:.4g}</text>)",
                       ratio == 1 ? "right" : "rule", kLeft, y(ratio), kRight, kLeft - 5, y(ratio) + 4, ratio);
  }
  for (int64_t tick = 1; tick <= most; tick += (most + int64_t{7}) / 8) {
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="141" text-anchor="middle">{}</text>)", x(static_cast<double>(tick)), tick);
  }
  for (const LossPoint& point : points) {
    svg += fmt::format(
        R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="4"><title>{} on {}: reported {:.7g}, expected {:.7g}</title></circle>)",
        point.holds ? "pass" : "fail", x(point.*along), std::abs(ratio_of(point)) < 1e30 ? y(ratio_of(point)) : kTop,
        counted(point.accumulation_steps, "micro-batch", "micro-batches"), counted(point.world_size, "rank"),
        point.observed, point.expected);
  }
  return svg + fmt::format(R"(<text x="168" y="157" text-anchor="middle">{}</text></svg>)", label);
}

std::string bar(const Benchmark& row, double longest, double limit) {
  if (!row.seconds) {
    return fmt::format(R"(<span>{}</span><span class="soft note">{}</span>)", xml_text(row.contender),
                       xml_text(row.message));
  }
  const auto percent = [&](double seconds) { return std::clamp(100 * seconds / longest, 0.0, 100.0); };
  std::string figures = fmt::format("{:.4g} ms", 1000 * *row.seconds);
  if (row.ratio_to_limit && row.role != "limit") figures += fmt::format(", {:.3g} copies", *row.ratio_to_limit);
  return fmt::format(
      R"(<span>{}</span><span class="track"><i class="{}" style="width:{:.2f}%"></i>{}</span><span>{}</span>)",
      xml_text(row.contender), xml_text(row.role), percent(*row.seconds),
      limit > 0 ? fmt::format(R"(<u style="left:{:.2f}%"></u>)", percent(limit)) : "", figures);
}

}  // namespace

std::string loss_plots(const Report& report) {
  constexpr size_t kMostPlots = 60;
  std::string html;
  size_t plots = 0;
  for (const Group& variant : group_by(all_of(report.results), title_of)) {
    std::vector<LossPoint> on_one_rank;
    std::vector<LossPoint> on_any;
    for (const Result* result : variant) {
      std::ranges::copy(result->losses, std::back_inserter(suite_of(*result) == "world" ? on_any : on_one_rank));
    }
    if ((on_one_rank.empty() && on_any.empty()) || ++plots > kMostPlots) continue;
    html += fmt::format("<figure><figcaption>{}</figcaption><div class=\"panels\">{}{}</div></figure>\n",
                        xml_text(title_of(*variant.front())),
                        panel(on_one_rank, &LossPoint::accumulation_steps, "accumulation steps"),
                        panel(on_any, &LossPoint::world_size, "world size"));
  }
  if (plots > kMostPlots) html += fmt::format("<p class=\"soft\">{} more are left out.</p>", plots - kMostPlots);
  if (html.empty()) return "";
  return "<p class=\"soft\">Each dot is a case: the loss that was reported, over that of the unsplit batch. It should "
         "lie "
         "on 1.</p><div class=\"plots\">" +
         html + "</div>";
}

std::string benchmark_bars(const Report& report) {
  std::string html;
  std::set<std::string> done;
  for (const Benchmark& first : report.benchmarks) {
    if (!done.insert(first.name).second) continue;
    std::vector<Benchmark> rows = report.benchmarks;
    std::erase_if(rows, [&](const Benchmark& row) { return row.name != first.name; });
    const double longest = std::ranges::max(rows, {}, &Benchmark::seconds).seconds.value_or(1);
    const auto limit = std::ranges::find(rows, "limit", &Benchmark::role);
    html += fmt::format(R"(<figure><figcaption>{} <span class="soft">{}, {}</span></figcaption><div class="bars">)",
                        xml_text(first.name), xml_text(first.device), counted(first.threads, "thread"));
    for (const Benchmark& row : rows) html += bar(row, longest, limit == rows.end() ? 0 : limit->seconds.value_or(0));
    html += "</div></figure>\n";
  }
  return html.empty() ? "" : "<p class=\"soft\">Shorter is better. The line marks a plain copy.</p>" + html;
}

}  // namespace isoloss::reports
