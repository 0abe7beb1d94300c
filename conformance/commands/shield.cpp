#include "isoloss/conformance/commands/shield.h"

#include <fmt/format.h>

#include <cstdlib>

#include "isoloss/conformance/commands/probed.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLibrary = "libisoloss_shield.so";

// What a run downloads or compiles is kept for the next.
std::string unshielded(const fs::path& scratch) {
  const auto folder_in = [](const char* variable, const fs::path& usual = {}) {
    const char* const value = std::getenv(variable);
    return value != nullptr && *value != '\0' ? fs::path(value) : usual;
  };
  const fs::path home = folder_in("HOME", scratch);
  const fs::path cache = folder_in("XDG_CACHE_HOME", home / ".cache");
  std::string starts = "/proc/\n/sys/";
  for (const fs::path& folder :
       {scratch, cache / "huggingface", cache / "torch", cache / "torch_extensions", home / ".triton",
        folder_in("HF_HUB_CACHE"), folder_in("HF_DATASETS_CACHE"), folder_in("HF_HOME", cache / "huggingface") / "hub",
        folder_in("HF_HOME", cache / "huggingface") / "datasets"}) {
    if (std::error_code ignored; !folder.empty())
      starts += "\n" + (fs::weakly_canonical(folder, ignored) / "").string();
  }
  return starts;
}

}  // namespace

Shield::Shield(fs::path scratch, fs::path folder) : scratch_(std::move(scratch)), folder_(std::move(folder)) {
  fs::create_directories(folder_);
  // The loader takes a space or a colon in the installation's path for the end of a name.
  fs::create_symlink(fs::canonical(fs::read_symlink("/proc/self/exe").parent_path() / kLibrary), folder_ / kLibrary);
  if (folder_.string().find_first_of(" :\n") != std::string::npos)
    throw std::runtime_error("the temporary folder's path has a space or a colon; set TMPDIR to another");
}

Shield::~Shield() {
  std::error_code ignored;
  std::map<fs::path, bool, std::greater<>> made;  // the innermost first, and whether it came with all that it holds
  for (fs::directory_iterator note(folder_, ignored), end; note != end; note.increment(ignored)) {
    const fs::path kind = note->path().extension();
    if (kind == ".made" || kind == ".moved") made[fs::read_symlink(*note, ignored)] |= kind == ".moved";
  }
  for (const auto& [path, is_whole] : made) is_whole ? fs::remove_all(path, ignored) : fs::remove(path, ignored);
  fs::remove_all(folder_, ignored);
}

std::map<std::string, std::string> Shield::variables() const {
  return {{"LD_PRELOAD", led_by(folder_ / kLibrary, "LD_PRELOAD")},
          {"ISOLOSS_SHIELD", folder_},
          {"ISOLOSS_SHIELD_LIBRARY", folder_ / kLibrary},
          {"ISOLOSS_UNSHIELDED", unshielded(scratch_)},
          {"HF_HUB_DISABLE_TELEMETRY", "1"},
          {"WANDB_MODE", "disabled"},
          {"SWANLAB_MODE", "disabled"},
          {"COMET_START_ONLINE", "0"},
          {"NEPTUNE_MODE", "debug"},
          {"CLEARML_OFFLINE_MODE", "1"},
          {"MLFLOW_TRACKING_URI", fmt::format("sqlite:///{}/mlflow.db", folder_.string())}};
}

}  // namespace isoloss::commands
