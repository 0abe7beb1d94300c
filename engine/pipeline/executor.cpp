#include "isoloss/engine/pipeline/executor.h"

#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <utility>

#include "isoloss/engine/pipeline/random_replay.h"

namespace isoloss::engine::pipeline {
namespace {

struct MicroBatch {
  Values read;  // leaves, on which the gradients for earlier stages add up
  Values written;
  std::vector<std::pair<std::string, at::Tensor>> gradients;  // of `written`, one from each reader
  RandomState random_state;
};

Values call(const Stage& stage, const Values& read) {
  // A stage may work in place on what it reads. Autograd forbids that on a leaf, and the loss or a recomputation must
  // still see the original.
  Values arguments;
  for (const std::string& name : stage.reads) arguments[name] = read.at(name).clone();
  Values written = stage.forward(arguments);
  for (const std::string& name : stage.writes) {
    TORCH_CHECK_VALUE(written.contains(name) && written[name].defined(), "it must write '", name, "', but does not");
  }
  for (const auto& [name, tensor] : written) {
    TORCH_CHECK_VALUE(std::ranges::count(stage.writes, name) > 0, "it must declare what it writes, but '", name,
                      "' is not in `writes`");
  }
  return written;
}

void forward(const Stage& stage, at::Device device, MicroBatch& batch) {
  const auto run = [&] { batch.written = call(stage, batch.read); };
  if (!stage.checkpoint) return run_drawing(run);
  // Only a pass with autograd tells which values need a gradient. Its graph goes at once.
  batch.random_state = run_recorded(device, run);
  for (auto& [name, tensor] : batch.written) tensor = tensor.detach().requires_grad_(tensor.requires_grad());
}

void backward(const StageWork& work, at::Device device, MicroBatch& batch) {
  if (work.stage.checkpoint) {
    run_replayed(device, batch.random_state, [&] { batch.written = call(work.stage, batch.read); });
  }
  Values written = std::exchange(batch.written, {});
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> seeds;
  for (const auto& [name, gradient] : std::exchange(batch.gradients, {})) {
    roots.push_back(written.at(name));
    seeds.push_back(gradient.to(roots.back().device()));
  }
  run_drawing([&] {
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
    if (!work.backward_from_loss) return;
    written.insert(batch.read.begin(), batch.read.end());
    work.backward_from_loss(written);
  });
  work.after_backward();
}

// The gradient of a value that has none is an undefined tensor, so both ends always know the message's names.
std::vector<at::Tensor> outgoing(Pass pass, const Names& names, const MicroBatch& batch) {
  std::vector<at::Tensor> tensors;
  for (const std::string& name : names) {
    const at::Tensor& tensor = pass == Pass::kForward ? batch.written.at(name) : batch.read.at(name).grad();
    tensors.push_back(pass == Pass::kBackward && tensor.defined() ? tensor.to_dense() : tensor);
  }
  return tensors;
}

void accept(Pass pass, const Names& names, const std::vector<at::Tensor>& tensors, MicroBatch& batch) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (pass == Pass::kForward) {
      batch.read[names[i]] = tensors.at(i);
    } else if (tensors.at(i).defined()) {
      batch.gradients.emplace_back(names[i], tensors[i]);
    }
  }
}

}  // namespace

std::vector<Values> deliver_inputs(Grid& grid, const Wiring& wiring, const Plan& plan,
                                   const std::vector<Values>& supplied) {
  // An input is data: wherever it is supplied, it is read on the stage's device and gets no gradient.
  std::vector<Values> inputs(plan.window.length());
  grid.attempt(grid.label(), [&] {
    for (size_t i = 0; i < supplied.size(); ++i) {
      for (const auto& [name, tensor] : supplied[i]) {
        const auto readers = wiring.input_readers.find(name);
        if (!tensor.defined() || readers == wiring.input_readers.end()) continue;
        if (readers->second.contains(grid.stage())) inputs[i][name] = tensor.detach().to(grid.device());
      }
    }
  });
  for (const auto& route : plan.inputs) {
    const auto [from, to] = route.first;
    if (from == grid.stage()) {
      grid.send(to, [&] {
        std::vector<at::Tensor> tensors;
        for (const Values& values : supplied) {
          for (const std::string& name : route.second) tensors.push_back(values.at(name).detach());
        }
        return tensors;
      });
    } else if (to == grid.stage()) {
      grid.receive(from, [&](const std::vector<at::Tensor>& tensors) {
        size_t next = 0;
        for (Values& values : inputs) {
          for (const std::string& name : route.second) values[name] = tensors.at(next++);
        }
      });
    }
  }
  return inputs;
}

int64_t execute(Grid& grid, const Timetable& timetable, const Routes& routes, const StageWork& work,
                std::vector<Values> inputs) {
  std::vector<Link> links;
  for (const auto& [ends, names] : routes) links.push_back({ends.first, ends.second});
  const std::vector<Instruction> program = programs_of(timetable, links)[grid.stage()];

  std::vector<MicroBatch> batches(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) batches[i].read = std::move(inputs[i]);
  std::vector<int> uses_left(batches.size());
  for (const Instruction& instruction : program) ++uses_left[instruction.action.micro_batch];

  int64_t live = 0;
  int64_t peak = 0;
  for (const Instruction& instruction : program) {
    const Pass pass = instruction.action.pass;
    const int index = instruction.action.micro_batch;
    MicroBatch& batch = batches[index];
    if (instruction.kind == Instruction::kCompute) {
      const bool is_forward = pass == Pass::kForward;
      grid.attempt(
          c10::str(grid.label(), " failed in the ", is_forward ? "forward" : "backward", " pass of micro-batch ",
                   index),
          [&] { is_forward ? forward(work.stage, grid.device(), batch) : backward(work, grid.device(), batch); });
      peak = std::max(peak, live += is_forward ? 1 : -1);
    } else {
      const int peer = instruction.peer;
      const Names& names = routes.at({std::min(grid.stage(), peer), std::max(grid.stage(), peer)});
      if (instruction.kind == Instruction::kSend) {
        grid.send(peer, [&] { return outgoing(pass, names, batch); });
      } else {
        grid.receive(peer, [&](const std::vector<at::Tensor>& tensors) { accept(pass, names, tensors, batch); });
      }
    }
    if (--uses_left[index] == 0) batch = {};
  }
  return peak;
}

}  // namespace isoloss::engine::pipeline
