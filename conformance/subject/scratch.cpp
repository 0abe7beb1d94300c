#include "isoloss/conformance/subject/scratch.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace isoloss::conformance {

Scratch::Scratch() {
  std::string name = (std::filesystem::temp_directory_path() / "isoloss-XXXXXX").string();
  if (::mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), "cannot make " + name);
  path_ = std::filesystem::absolute(name);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace isoloss::conformance
