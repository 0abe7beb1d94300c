#pragma once

#include <cstddef>
#include <filesystem>

namespace isoloss::engine {

// Writes beside `path` and renames on `commit`, so that after a crash `path` holds the old file or the whole new one.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();

  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  // Keeps an error for `commit` to throw, since LibTorch's writer also calls this from a destructor.
  void append(const void* data, size_t size) noexcept;

  // Throws unless all that was appended is on the disk.
  void flush();

  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_;
  int error_ = 0;
};

}  // namespace isoloss::engine
