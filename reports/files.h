#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace isoloss::reports {

// A pipe or a device such as /dev/stdout, which is written to and not replaced.
bool is_stream(const std::filesystem::path& path);

// The absolute path without links, also of a file that does not exist yet.
std::filesystem::path resolved(const std::filesystem::path& path);

// The first few hundred bytes of a regular file, and otherwise none.
std::string head_of(const std::filesystem::path& path);

// Replaces the file only once the new text is safely on disk. It keeps its mode and its owner, and a link to it stays
// a link. Throws std::system_error.
void write_file(const std::filesystem::path& path, std::string_view text);

// The same, but false if there is a file that is not ours to replace: a link, one that starts with another line than
// the text, or one that has been written since `time`, by this process or by another.
bool write_unless_taken(const std::filesystem::path& path, std::string_view text, std::filesystem::file_time_type time);

// Why write_file would fail, as far as can be told beforehand.
std::optional<std::string> why_unwritable(const std::filesystem::path& path);

// Why files could not be written into this folder, which need not exist yet.
std::optional<std::string> why_unwritable_folder(const std::filesystem::path& folder);

// A name such as "my_loop.py:train" as part of a file name.
std::string file_stem(std::string_view name);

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
