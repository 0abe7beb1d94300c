#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>

namespace isoloss::reports {

// A file that cannot be used. The message is one line, and names the file, the place and the cause.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Text is UTF-8 unless its byte-order mark says otherwise. This gives it without the mark. `name` is for messages.
std::string decode_text(std::string bytes, const std::string& name);

// Also from a pipe.
std::string read_text(const std::filesystem::path& path, size_t most_mebibytes);

}  // namespace isoloss::reports
