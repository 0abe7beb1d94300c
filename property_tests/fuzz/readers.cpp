// Gives any bytes to every reader. Each may refuse them, by the exception that it documents, and may do nothing worse.
#include <cstdint>
#include <cstdlib>
#include <string>

#include "isoloss/conformance/case/loss_case.h"
#include "isoloss/conformance/run/describe.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/protocol.h"
#include "isoloss/reports/diff.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/formats.h"
#include "isoloss/reports/known_failures.h"
#include "isoloss/reports/terminal.h"

namespace isoloss {
namespace {

// NOLINTBEGIN(bugprone-empty-catch)
template <class Read>
void attempt(const Read& read) {
  try {
    read();
  } catch (const reports::InputError&) {
  } catch (const conformance::ProtocolError&) {
  } catch (const conformance::LoadError&) {
  } catch (const conformance::Interrupted&) {
  }
}
// NOLINTEND(bugprone-empty-catch)

// What was read can be written in every format, and what is written can be read again.
void use(const reports::Report& report) {
  for (const auto write : {reports::to_html, reports::to_junit, reports::to_markdown}) write(report);
  reports::closing_text(report, {});
  reports::diff_json(reports::diff({}, report));
  try {
    for (const reports::Change& change : reports::diff(report, reports::parse_report(reports::to_json(report), ""))) {
      if (change.kind != reports::Change::Kind::kCannotTell) std::abort();
    }
  } catch (const reports::InputError&) {
    std::abort();
  }
}

}  // namespace
}  // namespace isoloss

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace isoloss;
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  attempt([&] { use(reports::parse_report(reports::decode_text(bytes, ""), "")); });
  attempt([&] {
    const std::string text = reports::decode_text(bytes, "");
    reports::Report report{.results = {{.subject = "a", .property = "b/c", .verdict = reports::Verdict::kFail}}};
    const auto stale =
        apply_known_failures(reports::parse_known_failures(text, ""), report, [](auto&) { return false; });
    reports::updated_known_failures(text, stale, report);
  });
  attempt([&] { conformance::parse_list_reply(bytes); });
  attempt([&] { conformance::parse_load_reply(bytes); });
  attempt([&] { conformance::parse_run_reply(bytes); });
  attempt([&] { conformance::parse_repro_reply(bytes); });
  attempt([&] { conformance::describe(conformance::case_from_json(bytes)); });
  attempt([&] { conformance::describe(conformance::loss_case_from_json(bytes)); });
  return 0;
}
