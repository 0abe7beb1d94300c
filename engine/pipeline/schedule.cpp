#include "isoloss/engine/pipeline/schedule.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <tuple>

namespace isoloss::engine::pipeline {
namespace {

// Any durations give a safe order. With these usual ones, both ends of a message tend to reach it together.
int duration(Pass pass) { return pass == Pass::kForward ? 1 : 2; }

struct Slot {
  int stage = 0;
  Action action;
  int start = 0;
};

// When each action would start if messages took no time.
std::vector<Slot> simulate(const Timetable& timetable) {
  const int stages = static_cast<int>(timetable.size());
  std::vector<Slot> slots;
  std::map<std::tuple<int, Pass, int>, int> ends;
  std::vector<size_t> done(stages);
  std::vector<int> clocks(stages);
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < stages; ++stage) {
      for (; done[stage] < timetable[stage].size(); ++done[stage], moved = true) {
        const auto [pass, micro_batch] = timetable[stage][done[stage]];
        if (pass == Pass::kBackward && !ends.contains({stage, Pass::kForward, micro_batch})) break;
        const int before = pass == Pass::kForward ? stage - 1 : stage + 1;
        if (before >= 0 && before < stages) {
          const auto end = ends.find({before, pass, micro_batch});
          if (end == ends.end()) break;
          clocks[stage] = std::max(clocks[stage], end->second);
        }
        slots.push_back({stage, {pass, micro_batch}, clocks[stage]});
        ends[{stage, pass, micro_batch}] = clocks[stage] += duration(pass);
      }
    }
  }
  for (int stage = 0; stage < stages; ++stage) {
    TORCH_CHECK_VALUE(done[stage] == timetable[stage].size(),
                      "programs_of: every action must become ready, but action ", done[stage], " of stage ", stage,
                      " never does");
  }
  return slots;
}

}  // namespace

Timetable timetable_of(PipelineSchedule schedule, int stages, int micro_batches) {
  Timetable timetable(stages);
  for (int stage = 0; stage < stages; ++stage) {
    const int most_live = schedule == PipelineSchedule::kGPipe ? micro_batches : stages - stage;
    for (int forward = 0, backward = 0; backward < micro_batches;) {
      const bool has_room = forward < micro_batches && forward - backward < most_live;
      timetable[stage].push_back(has_room ? Action{Pass::kForward, forward++} : Action{Pass::kBackward, backward++});
    }
  }
  return timetable;
}

std::vector<std::vector<Instruction>> programs_of(const Timetable& timetable, const std::vector<Link>& links) {
  struct Event {
    int stage = 0;
    Instruction instruction;
  };
  // By time, and at one time the messages come before the actions that may need them.
  std::multimap<std::pair<int, bool>, Event> events;
  for (const auto& [stage, action, start] : simulate(timetable)) {
    events.insert({{start, true}, {stage, {Instruction::kCompute, action}}});
    const bool forward = action.pass == Pass::kForward;
    for (const auto& [from, to] : links) {
      if (stage != (forward ? from : to)) continue;
      events.insert(
          {{start + duration(action.pass), false}, {stage, {Instruction::kSend, action, forward ? to : from}}});
    }
  }

  std::vector<std::vector<Instruction>> programs(timetable.size());
  for (const auto& [time, event] : events) {
    const auto& [kind, action, peer] = event.instruction;
    programs[event.stage].push_back(event.instruction);
    if (kind == Instruction::kSend) programs[peer].push_back({Instruction::kReceive, action, event.stage});
  }
  return programs;
}

}  // namespace isoloss::engine::pipeline
