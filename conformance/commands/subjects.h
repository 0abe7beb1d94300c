#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/subject/subject.h"
#include "isoloss/conformance/subject/worker.h"

namespace isoloss::commands {

// A name on the command line, and what it stands for.
struct NamedSubject {
  std::string name;
  bool in_process = false;  // the engine also has this variant, which needs no worker
  std::unique_ptr<conformance::Worker> worker;
  std::optional<conformance::LoadedSubject> loaded;
  std::unique_ptr<conformance::Worker> twin;  // a second one, where that is safe and worth its start
  conformance::LoadedSubject loaded_twin;
  std::optional<conformance::LoadError> error;  // why it cannot be run
  std::vector<std::string> variants;            // those asked for; all of them if empty
};

// Finds the subjects, and loads users' own, so that every mistake shows before the first case. A wrong name throws
// UsageError. A subject whose environment is at fault gets its error, printed at once, and does not stop the others.
std::vector<NamedSubject> find_subjects(Run& run, const std::optional<conformance::ModelSource>& models);

// Loads the subject unless that has been tried. Throws UsageError for a variant that it does not have.
void load(NamedSubject& subject, Run& run);

// Throws UsageError if the name is meant as FILE.py:FUNCTION, and lacks the function or the file.
void check_file_of(const std::string& name, const std::filesystem::path& folder);

// Throws UsageError for a flag whose path reads as a subject. `check --json hf-trainer` would pass the self-test.
void refuse_subjects_as_paths(const Arguments& arguments);

// Says why a subject cannot be loaded, or throws UsageError if the command line is to blame.
void complain_of(const std::string& name, const conformance::LoadError& error, Run& run);

// The named subjects. A worker is asked for them once.
const std::vector<conformance::CatalogueEntry>& catalogue(const Arguments& arguments);

// The training suites on each variant of each subject, added to the run's report.
void check_subjects(Run& run);

// The kernel suite on one loss function, added to the run's report.
void check_loss(Run& run, const std::string& name);

struct PlannedVariant {
  conformance::Subject* variant;
  conformance::Settings settings;
};

// Which of a subject's variants run, and on which properties. One that the user named gets all that were selected.
std::vector<PlannedVariant> plan_variants(const conformance::LoadedSubject& subject, const Arguments& arguments);

}  // namespace isoloss::commands
