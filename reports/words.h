#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace isoloss::reports {

// "1 rank", "2 ranks". The plural is the singular with an s unless given.
std::string counted(size_t count, std::string_view singular, std::string_view plural = {});

// "a", "a and b", "a, b and c".
std::string listed(const std::vector<std::string>& items);

// "0.52%", "38.1%", "1050%".
std::string percent(double share, int digits = 3);

// About the last 2,000 bytes of a log. No line is cut, since part of a secret could not be recognised.
std::string last_lines(std::string_view log);

// The text with control characters other than line feeds spelled out, so that a subject's words cannot drive the
// terminal.
std::string printable(std::string_view text);

// The text as one word of a shell command.
std::string shell_word(std::string_view text);
std::string shell_command(const std::vector<std::string>& words);

// Users' text, made safe for each format. All give valid UTF-8 without control characters other than line feed and tab.
std::string plain_text(std::string_view text);

// One line of Markdown code, in which nothing is markup, a link or a mention.
std::string markdown_code(std::string_view text);

// The same for a block of lines.
std::string markdown_block(std::string_view text);

}  // namespace isoloss::reports
