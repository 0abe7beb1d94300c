#pragma once

#include <span>
#include <string>

#include "isoloss/reports/causes.h"

namespace isoloss::reports {

struct TextStyle {
  bool colour = false;
  bool verbose = false;           // a line for each property, not for each suite
  std::string python = "python";  // that runs the repro scripts
  bool shows_seed = true;
};

// The subject's name, versions and notes.
std::string subject_text(const SubjectInfo& subject, const TextStyle& style);

std::string note_text(const std::string& note);

// The verdicts on one variant of a subject.
std::string verdicts_text(std::span<const Result> results, const TextStyle& style);

// One row of the table of `--model all`: the verdict on one model under one variant.
std::string model_row(std::span<const Result> results, const TextStyle& style);

// The end of that table.
std::string models_text(const Report& report);

// What went wrong in a group of results with one cause.
std::string cause_text(const Group& group, const TextStyle& style);

// A table for each workload.
std::string benchmarks_text(std::span<const Benchmark> rows);

// What went wrong, one message for each cause, and the totals.
std::string closing_text(const Report& report, const TextStyle& style);

}  // namespace isoloss::reports
