#include "isoloss/reports/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <iconv.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <random>
#include <system_error>
#include <tuple>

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

fs::path temporary_beside(const fs::path& path) {
  // Not the process id, which runs in two containers may share.
  return path.parent_path() / (".isoloss-" + std::to_string(std::random_device()()) + ".tmp");
}

// A new file that is to take the place of `target`. Nobody can open it who cannot open that one.
int create(const fs::path& path, const fs::path& target) {
  struct stat old{};
  const bool replaces = ::stat(target.c_str(), &old) == 0;
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
  if (file < 0 || !replaces) return file;
  // Only root may give a file away, and some file systems have neither owners nor modes.
  if (::fchown(file, old.st_uid, old.st_gid) != 0) std::ignore = ::fchown(file, -1, old.st_gid);
  ::fchmod(file, old.st_mode & 07777U);
  return file;
}

std::string from_utf16(std::string bytes, const std::string& name) {
  std::string text(bytes.size() * 2, '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  ::iconv(converter, &from, &unread, &to, &room);
  ::iconv_close(converter);
  if (unread > 0)
    throw InputError(fmt::format("{}: byte {}: not valid UTF-16; save it as UTF-8", name, bytes.size() - unread));
  text.resize(text.size() - room);
  return text;
}

}  // namespace

bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored));
}

fs::path resolved(const fs::path& path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  fs::path target = fs::absolute(path, error);
  // weakly_canonical does not follow a link whose target is missing.
  for (int links = 0; links < kMostLinks && fs::is_symlink(target, error); ++links) {
    target = target.parent_path() / fs::read_symlink(target, error);
  }
  target = fs::weakly_canonical(target, error);
  return error ? path : target;
}

std::string head_of(const fs::path& path) {
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return "";
  std::string head(512, '\0');
  head.resize(std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head)).gcount());
  return head;
}

void write_file(const fs::path& path, std::string_view text) {
  if (is_stream(path)) {
    if (write_and_close(::open(path.c_str(), O_WRONLY | O_CLOEXEC), text, /*sync=*/false)) return;
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
  const fs::path target = resolved(path);
  const fs::path temporary = temporary_beside(target);
  if (write_and_close(create(temporary, target), text, /*sync=*/true) &&
      ::rename(temporary.c_str(), target.c_str()) == 0)
    return;
  const int cause = errno;
  ::unlink(temporary.c_str());
  throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
}

bool write_unless_taken(const fs::path& path, std::string_view text, fs::file_time_type time) {
  // Closing the folder unlocks it. Where a file system has no locks, only the check remains.
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir(resolved(path).parent_path().c_str()), ::closedir);
  if (folder) ::flock(::dirfd(folder.get()), LOCK_EX);
  std::error_code missing;
  const fs::file_status status = fs::symlink_status(path, missing);
  const std::string_view first_line = text.substr(0, text.find('\n'));
  if (fs::exists(status) && (!fs::is_regular_file(status) || !head_of(path).starts_with(first_line) ||
                             fs::last_write_time(path, missing) >= time)) {
    return false;
  }
  write_file(path, text);
  return true;
}

std::optional<std::string> why_unwritable(const fs::path& path) {
  if (is_stream(path)) return std::nullopt;
  std::error_code error;
  if (!path.has_filename() || fs::is_directory(path, error)) return "it is a folder";
  if (error && error != std::errc::no_such_file_or_directory) return error.message();
  if (::access(path.c_str(), W_OK) != 0 && errno == EACCES) return "it is write-protected";
  const fs::path temporary = temporary_beside(resolved(path));
  if (!write_and_close(create(temporary, path), "", /*sync=*/false)) {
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

std::string decode_text(std::string bytes, const std::string& name) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return from_utf16(std::move(bytes), name);
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  return bytes;
}

std::string read_text(const std::filesystem::path& path, size_t most_mebibytes) {
  const auto unreadable = [&] {
    return InputError(fmt::format("cannot read '{}': {}", path.string(), std::strerror(errno)));
  };
  const auto too_large = [&] {
    return InputError(fmt::format("{}: larger than the limit of {} MiB", path.string(), most_mebibytes));
  };
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) throw unreadable();
  std::error_code is_stream;
  const uintmax_t size = std::filesystem::file_size(path, is_stream);
  if (!is_stream && size > most_mebibytes << 20U) throw too_large();
  std::string bytes;
  bytes.reserve(is_stream ? 0 : size);
  std::array<char, 65536> chunk{};
  while (std::feof(file.get()) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw unreadable();
    if (bytes.size() > most_mebibytes << 20U) throw too_large();
  }
  return decode_text(std::move(bytes), path.string());
}

}  // namespace isoloss::reports
