#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "isoloss/reports/report.h"

// Keeps the secrets of the environment and of the options out of all that a run writes. There are three kinds of text:
// - An option has a structure, and a secret value in it is replaced as a whole. `replay` asks for such an option again.
// - What a subject said, in an exception or its log, may hold a secret anywhere and in any spelling. It is searched.
// - What isoloss wrote itself, such as names, verdicts and code, is never edited. A repro script that would hold a
//   secret is dropped for one that calls `replay`.
namespace isoloss::reports {

inline constexpr std::string_view kHidden = "[hidden]";

class Secrets {
 public:
  // Those of the environment and of these options. A variable whose value the report shows anyway, as a part of one of
  // the `shown` texts or of an option, is none unless its name says so.
  explicit Secrets(const std::vector<std::string>& options = {}, const std::vector<std::string>& shown = {});

  // Adds those in a file of settings that an option names.
  void add_settings(const std::string& text);

  std::string stored_option(const std::string& option) const;
  // `watched` is the user's own command, with which isoloss's ends unless it came from the settings.
  std::vector<std::string> stored_command(std::vector<std::string> command,
                                          const std::vector<std::string>& watched) const;

  // In what a subject said.
  void hide(std::string& text) const;
  void hide(Result& result) const;

 private:
  // One that could be ordinary text is hidden only where it stands whole.
  enum class Match : uint8_t { kWholeWords, kAnyLongPart };

  struct Span {
    size_t start;
    size_t end;
  };

  void add(std::string_view secret);
  bool add_named(const std::vector<std::string>& names, std::string_view value);
  std::vector<Span> occurrences(std::string_view text) const;
  std::vector<Span> secrets_in(std::string_view text) const;
  bool is_in_script(std::string_view script) const;

  bool are_options_secret_ = false;
  std::map<std::string, Match> secrets_;
  std::multimap<std::string, std::string, std::less<>> by_name_;  // values that are hidden where they follow their name
};

}  // namespace isoloss::reports
