#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace isoloss::reports {

// Replaces the file only once the new text is safely on disk. Throws std::system_error.
void write_file(const std::filesystem::path& path, std::string_view text);

// The same, but false if the file has been written since `time`, by this process or by another.
bool write_unless_newer(const std::filesystem::path& path, std::string_view text, std::filesystem::file_time_type time);

// Why write_file would fail, as far as can be told beforehand.
std::optional<std::string> why_unwritable(const std::filesystem::path& path);

// Why files could not be written into this folder, which need not exist yet.
std::optional<std::string> why_unwritable_folder(const std::filesystem::path& folder);

// A name such as "my_loop.py:train" as part of a file name.
std::string file_stem(std::string_view name);

}  // namespace isoloss::reports
