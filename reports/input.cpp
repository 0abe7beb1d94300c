#include "isoloss/reports/input.h"

#include <fmt/format.h>
#include <iconv.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

namespace isoloss::reports {
namespace {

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
