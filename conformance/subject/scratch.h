#pragma once

#include <filesystem>

namespace isoloss::conformance {

// A new temporary folder, removed with all that it holds. Throws std::system_error.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace isoloss::conformance
