#pragma once

#include <string>
#include <string_view>

// Users' text, made safe for each format. All give valid UTF-8 without control characters other than line feed and tab.
namespace isoloss::reports {

std::string plain_text(std::string_view text);

// One line of Markdown code, in which nothing is markup, a link or a mention.
std::string markdown_code(std::string_view text);

// The same for a block of lines.
std::string markdown_block(std::string_view text);

}  // namespace isoloss::reports
