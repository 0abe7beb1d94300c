#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/worker/worker.h"
#include "isoloss/reports/progress.h"

namespace isoloss::cli {

// A name on the command line, and what it stands for.
struct NamedSubject {
  std::string name;
  std::unique_ptr<conformance::Worker> worker;
  std::optional<conformance::LoadedSubject> loaded;
  std::optional<conformance::LoadError> error;  // why it cannot be run
};

// Finds the subjects, and loads users' own, so that every mistake shows before the first case. A wrong name throws
// UsageError. A subject whose environment is at fault gets its error, printed at once, and does not stop the others.
std::vector<NamedSubject> find_subjects(const std::vector<std::string>& names, const std::string& python,
                                        reports::Progress& progress);

// Loads the subject unless that has been tried.
void load(NamedSubject& subject, reports::Progress& progress);

// Drops the variants of a loaded subject that are not named, unless none is. Throws UsageError.
void keep_variants(NamedSubject& subject, const std::vector<std::string>& names);

std::vector<conformance::CatalogueEntry> catalogue(const std::string& python);

}  // namespace isoloss::cli
