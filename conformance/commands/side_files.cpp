#include "isoloss/conformance/commands/side_files.h"

#include <fmt/format.h>

#include <utility>

#include "isoloss/reports/files.h"
#include "isoloss/reports/formats.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

// "examples/my_loop.py:train" is "my_loop-train".
std::string short_name(const std::string& name) {
  const size_t colon = name.rfind(':');
  if (colon == std::string::npos) return name;
  return std::filesystem::path(name.substr(0, colon)).stem().string() + name.substr(colon);
}

}  // namespace

std::optional<std::string> SideFiles::save_log(const std::string& subject, const std::string& log) {
  return save(reports::file_stem(short_name(subject)), ".log", "isoloss: what the subject printed\n" + log);
}

void SideFiles::save_repro(reports::Result& result, const reports::SubjectInfo& subject,
                           const reports::Invocation& invocation) {
  const std::string stem = reports::file_stem(fmt::format("{} {} {} {}", short_name(result.subject), result.variant,
                                                          short_name(result.model), result.property));
  // The failures of one cause share the script that shows it.
  const std::string key = result.subject + result.script;
  if (result.script.empty() || !scripts_.contains(key)) {
    const std::string whole = reports::repro_script(result, subject, invocation);
    scripts_[key] = {whole, save(stem, ".py", whole)};
  }
  std::tie(result.script, result.repro) = scripts_.at(key);
}

std::optional<std::string> SideFiles::save(const std::string& stem, const std::string& extension,
                                           const std::string& text) {
  try {
    std::filesystem::create_directories(folder_);
    std::string name = stem + extension;
    const auto write = [&] {
      return !claimed_.has(folder_ / name) && reports::write_unless_taken(folder_ / name, text, started_);
    };
    for (int number = 2; !write(); ++number) name = fmt::format("{}-{}{}", stem, number, extension);
    return folder_ / name;
  } catch (const std::system_error& error) {
    if (!std::exchange(has_warned_, true))
      fmt::print(stderr, "isoloss: {}; give --out another folder\n", reports::printable(error.what()));
    return std::nullopt;
  }
}

}  // namespace isoloss::commands
