#include "isoloss/conformance/commands/subjects.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <future>
#include <map>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

using conformance::CatalogueEntry;
using conformance::LoadError;

constexpr const char* kEngine = "engine";
constexpr std::array kNamedLosses{"torch", "cross_entropy", "cross_entropy_and_grad", "vocab_parallel_cross_entropy"};

bool is_function(const std::string& name) { return name.find(':') != std::string::npos || name.ends_with(".py"); }

const CatalogueEntry& entry_named(const std::vector<CatalogueEntry>& known, const std::string& name) {
  const auto entry = std::ranges::find(known, name, &CatalogueEntry::name);
  if (entry != known.end()) return *entry;
  std::vector<std::string> names;
  std::ranges::transform(known, std::back_inserter(names), &CatalogueEntry::name);
  throw UsageError(
      fmt::format("unknown subject '{}'; give FILE.py:FUNCTION or one of {}", name, fmt::join(names, ", ")));
}

void give_up(NamedSubject& subject, const LoadError& error, Run& run) {
  complain_of(subject.name, error, run);
  subject.error = error;
}

void keep_variants(NamedSubject& subject) {
  const std::vector<std::string>& names = subject.variants;
  std::vector<std::string> known;
  for (const auto& variant : subject.loaded->variants) known.push_back(variant->declaration().variant);
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) > 0) continue;
    std::erase(known, "");
    throw UsageError(fmt::format("--variant: {} has no variant '{}'; {}", subject.name, name,
                                 known.empty() ? "leave the flag out" : "it has " + reports::listed(known)));
  }
  std::erase_if(subject.loaded->variants, [&](const auto& variant) {
    const conformance::Declaration& declaration = variant->declaration();
    return names.empty() ? !declaration.is_default : std::ranges::count(names, declaration.variant) == 0;
  });
}

conformance::LoadedSubject load_variants(NamedSubject& subject, const Arguments& arguments) {
  conformance::LoadedSubject loaded = subject.in_process ? arguments.load_engine() : conformance::LoadedSubject();
  if (subject.in_process && subject.variants == std::vector{loaded.variants.front()->declaration().variant})
    return loaded;
  auto twin = std::async([&] { return subject.twin ? subject.twin->load() : conformance::LoadedSubject(); });
  conformance::LoadedSubject of_worker = subject.worker->load();
  subject.loaded_twin = twin.get();
  if (!subject.in_process) return of_worker;
  if (subject.twin) subject.loaded_twin.variants.push_back(std::move(arguments.load_engine().variants.front()));
  std::ranges::move(of_worker.variants, std::back_inserter(loaded.variants));
  return loaded;
}

// A user's own code may use a fixed port or file, so it never runs twice at a time. Nor does what needs a GPU, a
// launcher's ranks or the one reference of --model.
bool may_have_twin(const std::string& name, const Arguments& arguments) {
  const auto properties = conformance::selected_properties(arguments.settings);
  const auto suite_of = [](const conformance::Property* each) { return each->name.substr(0, each->name.find('/')); };
  const auto names_code = [](const std::string& option) { return option.find(".py") != std::string::npos; };
  return !is_function(name) && entry_named(catalogue(arguments), name).is_adapter &&
         std::ranges::none_of(arguments.options, names_code) && arguments.model.empty() && arguments.data.empty() &&
         arguments.device == "cpu" && std::getenv("ISOLOSS_CLUSTER") == nullptr && arguments.replayed.empty() &&
         std::thread::hardware_concurrency() > 1 && properties.size() > 8 &&
         suite_of(properties.front()) != suite_of(properties.back());
}

}  // namespace

void check_file_of(const std::string& name, const std::filesystem::path& folder) {
  if (!is_function(name)) return;
  const size_t colon = name.rfind(':');
  if (colon == std::string::npos || colon + 1 == name.size()) {
    throw UsageError(fmt::format("'{}' names no function; write FILE.py:FUNCTION", name));
  }
  std::error_code ignored;
  if (const auto file = folder / name.substr(0, colon); !std::filesystem::is_regular_file(file, ignored)) {
    throw UsageError(fmt::format("there is no file '{}'; give its path from the {}", file.string(),
                                 folder.empty() ? "current folder" : "folder of pyproject.toml"));
  }
}

void refuse_subjects_as_paths(const Arguments& arguments) {
  auto paths = arguments.outputs.by_flag();
  paths.insert(paths.end(), {{"--out", arguments.out}, {"--known-failures", arguments.known_failures}});
  for (const auto& [flag, path] : paths) {
    refuse_function_as_path(flag, path);
    // A folder may well be called after the subject that is checked.
    const bool is_checked =
        std::ranges::count(arguments.subjects, path) + std::ranges::count(arguments.losses, path) > 0;
    if (is_checked || path.empty() || is_stdout(path) || path.find_first_of("./") != std::string::npos) continue;
    if (std::ranges::count(kNamedLosses, path) > 0 ||
        std::ranges::count(catalogue(arguments), path, &CatalogueEntry::name) > 0) {
      throw UsageError(fmt::format(
          "{0}: '{1}' is a subject, but {0} takes a path; write `{1} {0} PATH`, or ./{1} for a path of that name", flag,
          path));
    }
  }
}

void complain_of(const std::string& name, const LoadError& error, Run& run) {
  if (error.cause == LoadError::Cause::kUsage) throw UsageError(error.what());
  std::string said = fmt::format("{}\n{}", error.what(), error.details);
  run.secrets.hide(said);
  run.progress.clear();
  fmt::print(stderr, "{}", reports::printable(fmt::format("isoloss: {}: {}", name, said)));
}

const std::vector<CatalogueEntry>& catalogue(const Arguments& arguments) {
  const std::string& python = arguments.python;
  static std::map<std::string, std::vector<CatalogueEntry>> by_python;
  if (const auto known = by_python.find(python); known != by_python.end()) return known->second;
  try {
    std::vector<CatalogueEntry> entries = conformance::list_subjects(python_worker(python));
    // The engine is built against isoloss's own torch, and never runs under --python.
    *std::ranges::find(entries, kEngine, &CatalogueEntry::name) = {kEngine, entry_named(entries, kEngine).summary,
                                                                   arguments.load_engine().versions, "", true};
    return by_python[python] = std::move(entries);
  } catch (const LoadError& error) {
    throw UsageError(fmt::format("{} cannot run a worker ({}); give --python an environment with Python 3.10 or later",
                                 python_worker(python).front(), error.what()));
  }
}

std::vector<NamedSubject> find_subjects(Run& run, const std::optional<conformance::ModelSource>& models) {
  const Arguments& arguments = run.arguments;
  const std::vector<std::string>& names = arguments.subjects;
  const std::vector<CatalogueEntry>& known = catalogue(arguments);
  for (const std::string& name : names) {
    if (!is_function(name)) entry_named(known, name);
    if (name == kEngine &&
        (models || !arguments.options.empty() || arguments.objective == "own" || !arguments.data.empty())) {
      throw UsageError(
          "the engine is C++ and takes none of --model, --option, --objective and --data; name another subject, such "
          "as hf-trainer");
    }
  }

  std::vector<NamedSubject> found;
  for (const std::string& name : names) {
    if (std::ranges::count(found, name, &NamedSubject::name) > 0) continue;
    NamedSubject& subject = found.emplace_back(name, name == kEngine && arguments.device == "cpu");
    subject.variants = arguments.variants;
    for (const Replayed& each : arguments.replayed) {
      if (each.subject == name && std::ranges::count(subject.variants, each.variant) == 0)
        subject.variants.push_back(each.variant);
    }
    const std::vector<std::string> command = python_worker(name == kEngine ? "" : arguments.python, arguments.folder);
    const conformance::LoadRequest request{name,
                                           arguments.device,
                                           arguments.settings.max_world,
                                           arguments.options,
                                           models,
                                           false,
                                           arguments.objective == "own",
                                           arguments.data};
    subject.worker = std::make_unique<conformance::Worker>(command, request);
    if (may_have_twin(name, arguments)) subject.twin = std::make_unique<conformance::Worker>(command, request);
    if (is_function(name)) {
      load(subject, run);
    } else if (const std::string& problem = entry_named(known, name).problem; !problem.empty()) {
      give_up(subject, LoadError(LoadError::Cause::kEnvironment, problem), run);
    }
  }
  return found;
}

void load(NamedSubject& subject, Run& run) {
  if (subject.loaded || subject.error) return;
  run.progress.show_briefly("loading " + subject.name);
  try {
    subject.loaded = load_variants(subject, run.arguments);
    keep_variants(subject);
  } catch (const LoadError& error) {
    give_up(subject, error, run);
  }
}

}  // namespace isoloss::commands
