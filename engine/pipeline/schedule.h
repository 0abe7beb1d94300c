#pragma once

#include <vector>

namespace isoloss::engine {

enum class PipelineSchedule {
  kGPipe,     // all forward passes, then all backward passes
  kOneFOneB,  // a stage holds no more micro-batches than there are stages from it to the last
};

namespace pipeline {

enum class Pass { kForward, kBackward };

struct Action {
  Pass pass = Pass::kForward;
  int micro_batch = 0;
};

// Each stage's actions, in order. Each pass takes the micro-batches in their own order.
using Timetable = std::vector<std::vector<Action>>;

Timetable timetable_of(PipelineSchedule schedule, int stages, int micro_batches);

// Values go from one stage to a later one, and their gradients come back.
struct Link {
  int from = 0;
  int to = 0;
};

struct Instruction {
  enum Kind { kCompute, kSend, kReceive };

  Kind kind = kCompute;
  Action action;
  int peer = 0;  // of a message
};

// Each stage's actions with its messages between them. All stages take their messages from one global order, so the
// earliest one that is outstanding always has both its ends ready, and blocking sends cannot deadlock.
// Throws if the timetable makes a stage wait for itself.
std::vector<std::vector<Instruction>> programs_of(const Timetable& timetable, const std::vector<Link>& links);

}  // namespace pipeline
}  // namespace isoloss::engine
