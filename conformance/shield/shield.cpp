// Keeps a trial run of `isoloss vary` from harming the user's files. Every process of the run preloads this library,
// which stands in for the C library's functions that change a file. A file that was there before is written as a copy,
// and is never removed or renamed. Whatever the run makes is noted, so that it can be removed afterwards.
//
// The copies and notes lie in the folder $ISOLOSS_SHIELD, under a hash of the path. $ISOLOSS_UNSHIELDED lists the
// starts of paths that are left alone. This uses no C++ library, since the user's Python may bring a newer one.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Path {
  char text[PATH_MAX + 64] = "";
};

template <typename... Values>
Path spelt(const char* format, Values... values) {
  Path path;
  std::snprintf(path.text, sizeof(path.text), format, values...);
  return path;
}

template <typename... Values>
int call(long number, Values... values) {
  return static_cast<int>(::syscall(number, values...));
}

// 0 if there is nothing.
mode_t mode_of(const Path& path) {
  struct stat status{};
  return call(SYS_newfstatat, AT_FDCWD, path.text, &status, AT_SYMLINK_NOFOLLOW) == 0 ? status.st_mode : 0;
}

bool is_left_alone(const char* path) {
  for (const char* start = std::getenv("ISOLOSS_UNSHIELDED"); start != nullptr && *start != '\0';) {
    const size_t length = std::strcspn(start, "\n");
    if (std::strncmp(path, start, length) == 0) return true;
    start += length + (start[length] == '\0' ? 0 : 1);
  }
  return std::strstr(path, "/__pycache__") != nullptr;
}

class File {
 public:
  File(int folder, const char* name, bool follows_links = false) {
    if (shield_ == nullptr || name == nullptr) return;
    Path given = *name == '/' || folder == AT_FDCWD ? spelt("%s%s", *name == '/' ? "/" : "./", name)
                                                    : spelt("/proc/self/fd/%d/%s", folder, name);
    if (!follows_links || ::realpath(given.text, path_.text) == nullptr) {
      for (size_t end = std::strlen(given.text); end > 2 && given.text[end - 1] == '/';) given.text[--end] = '\0';
      char* const slash = std::strrchr(given.text, '/');
      *slash = '\0';
      Path parent;
      if (::realpath(given.text, parent.text) == nullptr) return;
      path_ = spelt("%s/%s", parent.text[1] == '\0' ? "" : parent.text, slash + 1);
    }
    is_shielded_ = !is_left_alone(path_.text);
  }

  mode_t mode() const { return mode_of(path_); }
  bool is_users() const {
    return is_shielded_ && (S_ISREG(mode()) || S_ISDIR(mode()) || S_ISLNK(mode())) && !is_made();
  }
  bool has(const char* kind) const { return is_shielded_ && mode_of(entry(kind)) != 0; }
  // For the path's first so many letters.
  Path entry(const char* kind, size_t length = PATH_MAX) const {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < length && path_.text[i] != '\0'; ++i) hash = (hash ^ path_.text[i]) * 0x100000001b3;
    return spelt("%s/%016lx.%s", shield_, hash, kind);
  }
  Path content() const { return has("copy") ? entry("copy") : path_; }

  int note(const char* kind) const { return call(SYS_symlinkat, path_.text, AT_FDCWD, entry(kind).text), 0; }
  // Before it is made, so that no other rank can take it for the user's.
  void note_if_new(const char* kind = "made") const {
    if (is_shielded_ && mode() == 0) note("made"), note(kind);
  }

 private:
  bool is_made() const {
    for (size_t end = 1; path_.text[end] != '\0'; ++end) {
      if (path_.text[end] == '/' && mode_of(entry("moved", end)) != 0) return true;
    }
    return has("made");
  }

  const char* shield_ = std::getenv("ISOLOSS_SHIELD");
  Path path_;
  bool is_shielded_ = false;
};

// Closes `to`.
int pour(const Path& source, int to) {
  const int from = call(SYS_openat, AT_FDCWD, source.text, O_RDONLY | O_CLOEXEC);
  ssize_t sent = 0;
  while ((sent = ::sendfile(to, from, nullptr, INT_MAX)) > 0) continue;
  ::close(from);
  ::close(to);
  return static_cast<int>(sent);
}

// Whether the file's copy is to be opened in its place.
bool diverts(const File& file, int flags) {
  if (file.has("copy")) return true;
  if ((flags & O_CREAT) != 0) file.note_if_new();
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
  if (!writes || !S_ISREG(file.mode()) || !file.is_users() || ((flags & O_EXCL) != 0 && !file.has("gone")))
    return false;
  const Path part = spelt("%s-%d", file.entry("part").text, call(SYS_gettid));
  const int copy = call(SYS_openat, AT_FDCWD, part.text, O_CREAT | O_TRUNC | O_WRONLY | O_CLOEXEC, 0700);
  if ((flags & O_TRUNC) != 0 || file.has("gone") ? ::close(copy) == 0 : pour(file.content(), copy) == 0)
    call(SYS_linkat, AT_FDCWD, part.text, AT_FDCWD, file.entry("copy").text, 0);
  call(SYS_unlinkat, AT_FDCWD, part.text, 0);
  return true;
}

int open_at(int folder, const char* name, int flags, mode_t mode) {
  const File file(folder, name, (flags & O_NOFOLLOW) == 0);
  if (!diverts(file, flags)) return call(SYS_openat, folder, name, flags, mode);
  return call(SYS_openat, AT_FDCWD, file.entry("copy").text, file.has("gone") ? flags & ~O_EXCL : flags, mode);
}

int copy_to(const File& from, int folder, const char* name) {
  return pour(from.content(), open_at(folder, name, O_CREAT | O_TRUNC | O_WRONLY | O_CLOEXEC, from.mode() & 0777U));
}

mode_t mode_among(int flags, va_list rest) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

template <typename Function>
Function* original(Function* /*type*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

int shield_openat(int folder, const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_among(flags, rest);
  va_end(rest);
  return open_at(folder, name, flags, mode);
}

int shield_open(const char* name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_among(flags, rest);
  va_end(rest);
  return open_at(AT_FDCWD, name, flags, mode);
}

int shield_creat(const char* name, mode_t mode) { return open_at(AT_FDCWD, name, O_CREAT | O_TRUNC | O_WRONLY, mode); }

FILE* shield_fopen(const char* name, const char* how) {
  const int writing = *how == 'r' ? O_RDONLY : O_CREAT | O_RDWR | (*how == 'w' ? O_TRUNC : 0);
  const File file(AT_FDCWD, name, true);
  const bool is_diverted = diverts(file, writing | (std::strchr(how, '+') != nullptr ? O_RDWR : 0));
  return original(shield_fopen, "fopen64")(is_diverted ? file.entry("copy").text : name, how);
}

int shield_truncate(const char* name, off_t size) {
  const File file(AT_FDCWD, name, true);
  return call(SYS_truncate, diverts(file, O_RDWR) ? file.entry("copy").text : name, size);
}

int shield_mkostemp(char* pattern, int flags) {
  const int made = original(shield_mkostemp, "mkostemp64")(pattern, flags);
  if (const File file(AT_FDCWD, pattern); made >= 0 && file.is_users()) file.note("made");
  return made;
}

int shield_mkstemp(char* pattern) { return shield_mkostemp(pattern, 0); }

int shield_unlinkat(int folder, const char* name, int flags) {
  const File file(folder, name);
  if (!file.is_users()) return call(SYS_unlinkat, folder, name, flags);
  call(SYS_unlinkat, AT_FDCWD, file.entry("copy").text, 0);
  return file.note("gone");
}

int shield_unlink(const char* name) { return shield_unlinkat(AT_FDCWD, name, 0); }
int shield_rmdir(const char* name) { return shield_unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
int shield_remove(const char* name) {
  return S_ISDIR(mode_of(spelt("%s", name))) ? shield_rmdir(name) : shield_unlink(name);
}

int shield_mkdirat(int folder, const char* name, mode_t mode) {
  const File file(folder, name);
  file.note_if_new();
  return file.has("gone") ? 0 : call(SYS_mkdirat, folder, name, mode);
}

int shield_mkdir(const char* name, mode_t mode) { return shield_mkdirat(AT_FDCWD, name, mode); }

int shield_symlinkat(const char* target, int folder, const char* name) {
  const File file(folder, name);
  file.note_if_new();
  return file.has("gone") ? 0 : call(SYS_symlinkat, target, folder, name);
}

int shield_symlink(const char* target, const char* name) { return shield_symlinkat(target, AT_FDCWD, name); }

int shield_linkat(int from_folder, const char* from_name, int folder, const char* name, int flags) {
  const File from(from_folder, from_name, true);
  const File to(folder, name);
  if (from.is_users() || to.has("gone")) return copy_to(from, folder, name);
  to.note_if_new();
  return call(SYS_linkat, from_folder, from_name, folder, name, flags);
}

int shield_link(const char* from, const char* name) { return shield_linkat(AT_FDCWD, from, AT_FDCWD, name, 0); }

int shield_renameat2(int from_folder, const char* from_name, int folder, const char* name, unsigned flags) {
  const File from(from_folder, from_name);
  const File to(folder, name);
  if (from.mode() == 0 || !(from.is_users() || to.is_users())) {
    to.note_if_new("moved");
    return call(SYS_renameat2, from_folder, from_name, folder, name, flags);
  }
  if ((flags & RENAME_NOREPLACE) != 0 && to.mode() != 0 && !to.has("gone")) return errno = EEXIST, -1;
  if (!S_ISREG(from.mode())) return from.is_users() ? from.note("gone") : 0;
  return copy_to(from, folder, name) == 0 ? shield_unlinkat(from_folder, from_name, 0) : -1;
}

int shield_renameat(int from_folder, const char* from, int folder, const char* name) {
  return shield_renameat2(from_folder, from, folder, name, 0);
}

int shield_rename(const char* from, const char* name) { return shield_renameat2(AT_FDCWD, from, AT_FDCWD, name, 0); }

#define STANDS_FOR(symbol, function) \
  decltype(shield_##function) as_##symbol __asm__(#symbol) __attribute__((alias("shield_" #function)));
#define PLAIN(function) STANDS_FOR(function, function)
#define ALSO_64(function) PLAIN(function) STANDS_FOR(function##64, function)

// clang-format off
ALSO_64(open) ALSO_64(openat) ALSO_64(creat) ALSO_64(fopen) ALSO_64(truncate) ALSO_64(mkstemp) ALSO_64(mkostemp)
STANDS_FOR(__open_2, open) STANDS_FOR(__open64_2, open) STANDS_FOR(__openat_2, openat) STANDS_FOR(__openat64_2, openat)
PLAIN(unlink) PLAIN(unlinkat) PLAIN(rmdir) PLAIN(remove) PLAIN(mkdir) PLAIN(mkdirat) PLAIN(symlink) PLAIN(symlinkat)
PLAIN(link) PLAIN(linkat) PLAIN(rename) PLAIN(renameat) PLAIN(renameat2)
// clang-format on
}
