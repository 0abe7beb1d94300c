// Whether two runs had the same weights and samples, and what their modules made of one sample.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

struct Row {
  const Forward* forward;
  size_t index;

  const std::vector<double>& marks() const { return forward->rows[index]; }
};

std::vector<Row> rows_of(const Job& job, int step) {
  std::vector<Row> rows;
  for (const RankTrace* rank : job.ranks) {
    for (const Forward& forward : rank->forwards) {
      for (size_t i = 0; forward.step == step && i < forward.rows.size(); ++i) rows.push_back({&forward, i});
    }
  }
  return rows;
}

// The first mark is of the whole row, the second leaves out padding on the right, and the third that on the left.
bool are_same(const Row& one, const Row& other, size_t marks) {
  for (size_t i = 0; i < std::min(marks, one.marks().size()); ++i) {
    for (size_t j = 0; j < std::min(marks, other.marks().size()); ++j) {
      const double mark = one.marks()[i];
      const bool is_near = std::abs(mark - other.marks()[j]) <= one.forward->error * std::abs(mark);
      if (is_near && (mark != 0 || i + j == 0)) return true;
    }
  }
  return false;
}

size_t count_missing(const std::vector<Row>& rows, const std::vector<Row>& among) {
  return std::ranges::count_if(rows, [&](const Row& row) {
    return std::ranges::none_of(among, [&](const Row& other) { return are_same(row, other, 3); });
  });
}

// Tokens that are packed, or laid out by time, still add up to the same mark.
bool have_same_tokens(const std::vector<Row>& one, const std::vector<Row>& other) {
  double balance = 0;
  for (const Row& row : one) balance += row.marks().front();
  for (const Row& row : other) balance -= row.marks().front();
  return !one.empty() && one.front().forward->error == 0 && balance == 0;
}

std::string why_other_samples(const Job& job, const Job& reference, int step) {
  const std::vector<Row> rows = rows_of(job, step);
  const std::vector<Row> due = rows_of(reference, step);
  const size_t missing = count_missing(due, rows);
  const size_t strange = count_missing(rows, due);
  if (have_same_tokens(rows, due) || (rows.size() == due.size() && missing + strange == 0)) return "";
  if (rows.size() != due.size())
    return fmt::format("step {} has {} where the reference has {}", step, reports::counted(rows.size(), "row"),
                       due.size());
  const Job first{{job.ranks.front()}};
  if (job.ranks.size() > reference.ranks.size() && count_missing(rows, rows_of(first, step)) == 0)
    return "all ranks get the same samples; give each its own share, as DistributedSampler does";
  return fmt::format(
      "step {} lacks {} of the reference's {} samples. The script draws or orders them in a way that isoloss cannot "
      "make equal; read them through a DataLoader, or from the step's number alone",
      step, std::max(missing, strange), due.size());
}

// How often the first rank ran the model in the first step.
size_t calls_in(const SplitRun& run) {
  const size_t calls = std::ranges::count(run.job.first().forwards, 1, &Forward::step);
  return calls > 0 ? calls : run.steps.front().ranks.front()->length;
}

std::vector<std::string> ignored_placeholders(const Comparison& comparison, const SplitRun& run, bool samples_differ) {
  const SplitRun& reference = comparison.runs.front();
  const auto rows_in_a_call = [](const SplitRun& each) {
    return each.job.first().forwards.empty() ? 0 : each.job.first().forwards.front().rows.size();
  };
  const bool is_unsplit = run.split.accum > 1 && calls_in(run) == calls_in(reference);
  std::vector<std::string> names;
  const auto add_if = [&](const std::string& name, bool is_ignored) {
    if (is_ignored && has_placeholder(comparison.command, name)) names.push_back("{" + name + "}");
  };
  add_if("world", std::ssize(run.job.ranks) != run.split.world);
  add_if("batch", run.split != reference.split && (is_unsplit || samples_differ) && rows_in_a_call(run) > 0 &&
                      rows_in_a_call(run) == rows_in_a_call(reference));
  add_if("accum", is_unsplit);
  return names;
}

}  // namespace

bool start_alike(const FittedStep& step, const FittedStep& reference) {
  const auto may_be_equal = [](uint32_t one, uint32_t other) { return one == other || one == 0 || other == 0; };
  return step.ranks.front()->sizes == reference.ranks.front()->sizes &&
         std::ranges::equal(step.ranks.front()->weights_before, reference.ranks.front()->weights_before, may_be_equal);
}

std::string why_incomparable(const Comparison& comparison, const SplitRun& run) {
  const SplitRun& reference = comparison.runs.front();
  if (!run.job.is_whole()) return "some of its ranks left no trace on this machine";
  if (run.steps.empty()) return "its ranks took no step together";
  std::string samples;
  for (int step = 1; step <= std::min(run.job.first().steps, reference.job.first().steps) && samples.empty(); ++step)
    samples = why_other_samples(run.job, reference.job, step);
  if (const auto names = ignored_placeholders(comparison, run, !samples.empty()); !names.empty()) {
    return fmt::format("the script ignores {}: it ran its model {} in a step, on {}{}", reports::listed(names),
                       reports::counted(calls_in(run), "time"), reports::counted(run.job.ranks.size(), "rank"),
                       samples.empty() ? "" : ", and " + samples);
  }
  if (run.steps.front().ranks.front()->sizes != reference.steps.front().ranks.front()->sizes)
    return "its optimizer has other parameters than the reference's";
  if (!start_alike(run.steps.front(), reference.steps.front())) {
    return "it starts from other weights than the reference. Give it a fixed seed, and let nothing that depends on the "
           "split draw random numbers before the model is built";
  }
  return samples;
}

std::optional<std::string> first_coupled_module(const SplitRun& run, const SplitRun& reference, double tolerance) {
  const std::vector<Row> due = rows_of(reference.job, 1);
  std::optional<std::pair<size_t, std::string>> first;
  for (const Row& row : rows_of(run.job, 1)) {
    const auto is_it = [&](const Row& other) { return are_same(row, other, 2); };
    if (std::ranges::count_if(due, is_it) != 1) continue;
    const Row& other = *std::ranges::find_if(due, is_it);
    const std::vector<Layer>& theirs = other.forward->layers;
    for (size_t place = 0; place < theirs.size(); ++place) {
      const std::string& name = theirs[place].name;
      // A module that runs several times, or on tokens that were routed to it, has no one output for a sample.
      const auto is_once = [&](const auto& layers) { return std::ranges::count(layers, name, &Layer::name) == 1; };
      if (!is_once(theirs) || !is_once(row.forward->layers)) continue;
      const std::vector<double>& right = theirs[place].rows.at(other.index);
      const std::vector<double>& got = std::ranges::find(row.forward->layers, name, &Layer::name)->rows.at(row.index);
      double size = 0;
      for (const auto& values : theirs[place].rows) {
        for (const double value : values) size = std::max(size, std::abs(value));
      }
      const auto is_near = [&](double a, double b) { return std::abs(a - b) <= 2 * tolerance * size; };
      if (got.size() == right.size() && !std::ranges::equal(got, right, is_near) && (!first || place < first->first))
        first = {place, name};
    }
  }
  return first ? std::optional(first->second) : std::nullopt;
}

}  // namespace isoloss::conformance
