#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "arguments.h"
#include "isoloss/conformance/worker/worker.h"
#include "isoloss/reports/progress.h"

namespace isoloss::cli {

// A name on the command line, and what it stands for.
struct NamedSubject {
  std::string name;
  bool in_process = false;  // the engine also has this variant, which needs no worker
  std::unique_ptr<conformance::Worker> worker;
  std::optional<conformance::LoadedSubject> loaded;
  std::optional<conformance::LoadError> error;  // why it cannot be run
  std::vector<std::string> variants;            // those asked for; all of them if empty
};

// Finds the subjects, and loads users' own, so that every mistake shows before the first case. A wrong name throws
// UsageError. A subject whose environment is at fault gets its error, printed at once, and does not stop the others.
std::vector<NamedSubject> find_subjects(const Arguments& arguments,
                                        const std::optional<conformance::ModelSource>& models,
                                        reports::Progress& progress);

// Loads the subject unless that has been tried. Throws UsageError for a variant that it does not have.
void load(NamedSubject& subject, reports::Progress& progress);

// Throws UsageError if the name is meant as FILE.py:FUNCTION, and lacks the function or the file.
void check_file_of(const std::string& name);

// Says why a subject cannot be loaded, or throws UsageError if the command line is to blame.
void complain_of(const std::string& name, const conformance::LoadError& error, reports::Progress& progress);

std::vector<conformance::CatalogueEntry> catalogue(const std::string& python);

}  // namespace isoloss::cli
