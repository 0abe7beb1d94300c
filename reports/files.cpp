#include "isoloss/reports/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <memory>
#include <random>
#include <system_error>

namespace isoloss::reports {
namespace {

namespace fs = std::filesystem;

bool write_and_close(int file, std::string_view text, bool sync) {
  if (file < 0) return false;
  while (!text.empty()) {
    const ssize_t written = ::write(file, text.data(), text.size());
    if (written < 0 && errno != EINTR) break;
    if (written > 0) text.remove_prefix(written);
  }
  const bool complete = text.empty() && (!sync || ::fsync(file) == 0);
  const int cause = errno;
  const bool closed = ::close(file) == 0;
  if (!complete) errno = cause;
  return complete && closed;
}

// A pipe or a device such as /dev/stdout must be written to, not replaced.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored));
}

// Following a link keeps it, and puts the temporary file on the file system of its target.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : target;
}

fs::path temporary_beside(const fs::path& path) {
  // Not the process id, which runs in two containers may share.
  return path.parent_path() / (".isoloss-" + std::to_string(std::random_device()()) + ".tmp");
}

int create(const fs::path& path) { return ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666); }

}  // namespace

void write_file(const fs::path& path, std::string_view text) {
  if (is_stream(path)) {
    if (write_and_close(::open(path.c_str(), O_WRONLY | O_CLOEXEC), text, /*sync=*/false)) return;
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
  const fs::path target = resolved(path);
  const fs::path temporary = temporary_beside(target);
  if (write_and_close(create(temporary), text, /*sync=*/true) && ::rename(temporary.c_str(), target.c_str()) == 0)
    return;
  const int cause = errno;
  ::unlink(temporary.c_str());
  throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
}

bool write_unless_newer(const fs::path& path, std::string_view text, fs::file_time_type time) {
  // Closing the folder unlocks it. Where a file system has no locks, only the check remains.
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir(resolved(path).parent_path().c_str()), ::closedir);
  if (folder) ::flock(::dirfd(folder.get()), LOCK_EX);
  std::error_code missing;
  if (fs::last_write_time(path, missing) >= time && !missing) return false;
  write_file(path, text);
  return true;
}

std::optional<std::string> why_unwritable(const fs::path& path) {
  if (is_stream(path)) return std::nullopt;
  std::error_code error;
  if (!path.has_filename() || fs::is_directory(path, error)) return "it is a folder";
  if (error && error != std::errc::no_such_file_or_directory) return error.message();
  const fs::path temporary = temporary_beside(resolved(path));
  if (!write_and_close(create(temporary), "", /*sync=*/false)) {
    return errno == ENOENT ? "its folder does not exist or takes no files" : std::generic_category().message(errno);
  }
  ::unlink(temporary.c_str());
  return std::nullopt;
}

std::optional<std::string> why_unwritable_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::path existing = fs::absolute(folder);
  while (!fs::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing, ignored)) return existing.string() + " is not a folder";
  return why_unwritable(existing / ".isoloss-probe");
}

std::string file_stem(std::string_view name) {
  constexpr size_t kLongest = 100;
  std::string stem;
  for (const char letter : name.substr(name.size() > kLongest ? name.size() - kLongest : 0)) {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_') {
      stem += letter;
    } else if (!stem.empty() && stem.back() != '-') {
      stem += '-';
    }
  }
  return stem.empty() ? "subject" : stem;
}

}  // namespace isoloss::reports
