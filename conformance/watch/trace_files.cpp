#include "isoloss/conformance/watch/trace_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <sstream>

#include "isoloss/conformance/subject/message.h"
#include "isoloss/conformance/watch/sorting.h"
#include "isoloss/reports/files.h"

namespace isoloss::conformance {

using Json = nlohmann::json;

void to_json(Json& /*json*/, const Sketch& /*sketch*/) {}
void from_json(const Json& json, Sketch& sketch) {
  const std::vector<double> entries = decode_tensors({{"", json}}).at("");
  sketch.entries.assign(entries.begin(), entries.end());
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TokenLoss, classes, is_16_bit, divides_by_zero, positions, targets,
                                                rows, sequences, mass, spread, sequence_spread, loss_sum, own_sum,
                                                sequence_sum, loss_error, samples, label_digest, shift, is_shift_sure,
                                                is_vocabulary_split, has_own_labels_only)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Pass, line, losses, total, is_total_16_bit, is_gradient_16_bit, scale, by_sequence,
                                   is_causal, gradient)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Event, name, after, factor, limit, is_scaled, knows_scale, changes,
                                                line, missed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Update, step, optimizer, length, is_skipped, lr, passes, events, sizes, names,
                                   gradient, norm, is_sharded, weights_before, weights_after)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Layer, name, rows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Forward, step, rows, error, layers, is_16_bit, draws)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Logged, step, source, name, line, value, resolution)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankTrace, script, rank, world_size, meeting, started, versions)

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "isoloss.trace/1";
constexpr std::string_view kHeaderStart = R"({"format": "isoloss.trace/)";

void restore_numbers(Json& json) {
  if (json.is_structured()) std::ranges::for_each(json, restore_numbers);
  if (json == "nan" || json == "inf" || json == "-inf") json = decode_number(json);
}

bool is_valid(const Update& update) {
  const size_t size = update.gradient.entries.size();
  const auto fits = [&](const Pass& pass) {
    return pass.gradient.entries.empty() || pass.gradient.entries.size() == size;
  };
  return update.step > 0 && update.step < 1 << 30 && !update.passes.empty() &&
         std::ranges::all_of(update.passes, fits) &&
         std::ranges::all_of(
             update.sizes, [&](size_t each) { return each <= size; }) &&
         std::reduce(update.sizes.begin(), update.sizes.end()) == size &&
         update.weights_before.size() == update.weights_after.size() &&
         (update.weights_before.empty() || update.weights_before.size() == update.sizes.size());
}

void add_message(Json message, RankTrace& trace) {
  restore_numbers(message);
  const std::string kind = message.at("kind");
  trace.last_time = message.value("time", trace.last_time);
  if (kind == "update") {
    Update update = message;
    if (!is_valid(update)) throw ProtocolError("a step's sketches do not fit together");
    trace.steps = std::max(trace.steps, update.step);
    trace.updates[{update.step, update.optimizer}] = std::move(update);
  } else if (kind == "event") {
    for (auto& [key, update] : trace.updates) {
      if (update.step == message.at("step")) update.events.push_back(message.at("event"));
    }
  } else if (kind == "log") {
    trace.logs.push_back(message);
  } else if (kind == "forward") {
    trace.forwards.push_back(message);
  } else if (kind == "end") {
    message.at("steps").get_to(trace.steps);
    message.at("left_over").get_to(trace.left_over);
    trace.is_waiting = message.value("is_waiting", false);
  } else if (kind == "fault") {
    message.at("reason").get_to(trace.fault);
  }
}

void read_header(const Json& header, RankTrace& trace) {
  if (header.at("format") != kFormat) {
    throw ProtocolError(
        fmt::format("this release reads {}, not {:.40}; upgrade isoloss", kFormat, header.at("format").dump()));
  }
  header.get_to(trace);
  if (trace.rank < 0 || trace.rank >= trace.world_size) throw ProtocolError("its rank lies outside its world");
}

// The ranks of one job ran at the same time.
bool belongs_to(const RankTrace& trace, const Job& job) {
  return std::ranges::all_of(job.ranks, [&](const RankTrace* other) {
    return other->rank != trace.rank && other->world_size == trace.world_size && other->meeting == trace.meeting &&
           fs::path(other->script).filename() == fs::path(trace.script).filename() &&
           other->started <= trace.last_time && trace.started <= other->last_time;
  });
}

}  // namespace

bool TraceFolder::read_more(const fs::path& path, File& file) try {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw ProtocolError("it cannot be read");
  std::ostringstream added;
  added << stream.seekg(static_cast<std::streamoff>(file.done)).rdbuf();
  std::string_view rest = added.view();
  if (file.done == 0 && !kHeaderStart.starts_with(rest.substr(0, kHeaderStart.size()))) {
    throw ProtocolError("it is no trace of `isoloss watch`");
  }
  const size_t before = file.done;
  for (std::optional<size_t> size; (size = message_size(rest)) && *size <= rest.size(); rest.remove_prefix(*size)) {
    const Json message = unpack(rest.substr(0, *size));
    file.done == 0 ? read_header(message, file.trace) : add_message(message, file.trace);
    file.is_sealed = message.value("kind", "") == "sealed";
    file.done += *size;
  }
  file.is_sealed = file.is_sealed && rest.empty();
  return file.done > before;
} catch (const ProtocolError& error) {
  throw reports::InputError(fmt::format("{}: {}", path.string(), error.what()));
} catch (const Json::exception& error) {
  throw reports::InputError(
      fmt::format("{}: byte {}: the trace is damaged ({:.120})", path.string(), file.done, error.what()));
}

bool TraceFolder::read() {
  bool has_news = false;
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(folder_, ignored), end; entry != end; entry.increment(ignored)) {
    const fs::path path = entry->path();
    if (path.extension() == ".trace" && entry->is_regular_file(ignored)) has_news |= read_more(path, files_[path]);
    if (path.extension() != ".unwritable") continue;
    RankTrace& trace = files_[path.parent_path() / path.stem()].trace;
    has_news |= trace.fault.empty();
    trace.fault = "its trace could not be written; the disk may be full";
  }
  return has_news;
}

void TraceFolder::seal() {
  for (const auto& [path, file] : files_) {
    // A process that was killed may have left half a message.
    std::error_code failed;
    fs::resize_file(path, file.done, failed);
    if (!failed && file.done > 0) std::ofstream(path, std::ios::app) << pack({{"kind", "sealed"}});
  }
}

void TraceFolder::require_sealed() const {
  for (const auto& [path, file] : files_) {
    if (file.is_sealed || !file.trace.fault.empty()) continue;
    throw reports::InputError(path.string() +
                              ": the trace is cut short, or its run has not ended; copy it again when it has");
  }
}

std::vector<Job> TraceFolder::jobs() const {
  std::vector<const RankTrace*> traces;
  for (const auto& [path, file] : files_) {
    if (file.done > 0 || !file.trace.fault.empty()) traces.push_back(&file.trace);
  }
  sort_stably(traces, &RankTrace::started);
  std::vector<Job> jobs;
  for (const RankTrace* trace : traces) {
    const auto job = std::ranges::find_if(jobs, [&](const Job& each) { return belongs_to(*trace, each); });
    (job == jobs.end() ? jobs.emplace_back() : *job).ranks.push_back(trace);
  }
  for (Job& job : jobs) std::ranges::sort(job.ranks, {}, &RankTrace::rank);
  return jobs;
}

}  // namespace isoloss::conformance
