#include "isoloss/engine/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>
#include <system_error>
#include <utility>

namespace isoloss::engine {

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(path_.string() + ".partial-" + std::to_string(std::random_device{}())),
      descriptor_(::open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
}

AtomicFile::~AtomicFile() {
  ::close(descriptor_);
  ::unlink(partial_.c_str());
}

void AtomicFile::append(const void* data, size_t size) noexcept {
  for (size_t done = 0; done < size && error_ == 0;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, size - done);
    if (written >= 0) {
      done += written;
    } else if (errno != EINTR) {
      error_ = errno;
    }
  }
}

void AtomicFile::flush() {
  if (error_ == 0 && ::fsync(descriptor_) != 0) error_ = errno;
  if (error_ != 0) throw std::system_error(error_, std::generic_category());
}

void AtomicFile::commit() {
  flush();
  if (::rename(partial_.c_str(), path_.c_str()) != 0) throw std::system_error(errno, std::generic_category());

  // Makes the rename survive a power cut. Not every file system can, and the file is whole either way.
  const int folder = ::open(std::filesystem::absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  ::fsync(folder);
  ::close(folder);
}

}  // namespace isoloss::engine
