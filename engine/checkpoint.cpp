#include "isoloss/engine/checkpoint.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <c10/util/Type.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <optional>
#include <string>
#include <typeinfo>
#include <utility>

#include "isoloss/engine/atomic_file.h"
#include "isoloss/engine/comm/product_group.h"
#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr const char* kFormat = "isoloss.checkpoint/1";

// What a file holds besides the optimizer's state.
struct Saved {
  std::vector<at::Tensor> tensors;
  GradScaler scaler;
  int64_t updates = 0;
};

std::string describe(const at::Tensor& tensor) { return c10::str(tensor.scalar_type(), tensor.sizes()); }

// The class of the options tells LibTorch's optimizers apart, and is the same for a class derived from one.
std::string describe(const Updater& updater) {
  const torch::optim::OptimizerOptions& options = updater.optimizer().defaults();
  std::vector<size_t> sizes;
  for (const auto& group : updater.optimizer().param_groups()) sizes.push_back(group.params().size());
  return c10::str(c10::demangle(typeid(options).name()), " for groups of [", c10::Join(", ", sizes),
                  "] parameters and a ", updater.scaler().is_dynamic() ? "dynamic" : "fixed", " scale");
}

std::filesystem::path file_of(const std::filesystem::path& path, const GroupHandle& tensor) {
  if (tensor->getSize() == 1) return path;
  return c10::str(path.string(), ".tensor-", tensor->getRank(), "-of-", tensor->getSize());
}

void write(AtomicFile& file, const Updater& updater, const std::vector<at::Tensor>& state) {
  OutputArchive archive;
  archive.write("format", c10::IValue(kFormat));
  archive.write("setup", c10::IValue(describe(updater)));
  archive.write("tensors", c10::IValue(state));
  archive.write("scale", c10::IValue(updater.scaler().scale()));
  archive.write("clean_steps", c10::IValue(updater.scaler().state().clean_steps));
  archive.write("updates", c10::IValue(updater.updates()));
  OutputArchive optimizer(archive.compilation_unit());
  updater.optimizer().save(optimizer);
  archive.write("optimizer", optimizer);

  archive.save_to([&](const void* data, size_t size) {
    file.append(data, size);
    return size;
  });
  file.flush();
}

c10::IValue field(InputArchive& archive, const char* key) {
  c10::IValue value;
  TORCH_CHECK(archive.try_read(key, value), "it is no checkpoint of the engine, since it has no '", key, "'");
  return value;
}

InputArchive open(const std::filesystem::path& path, at::Device device) {
  TORCH_CHECK(std::filesystem::is_regular_file(path), "there is no such file");
  InputArchive archive;
  try {
    archive.load_from(path.string(), device);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "it is truncated or no checkpoint (", error.what_without_backtrace(), ")");
  }
  const std::string format = field(archive, "format").toStringRef();
  TORCH_CHECK(format == kFormat, "its format must be ", kFormat, ", but is ", format);
  return archive;
}

Saved read_matching(InputArchive& archive, const Updater& updater, const std::vector<at::Tensor>& state) {
  const std::string setup = field(archive, "setup").toStringRef();
  TORCH_CHECK(setup == describe(updater), "the engine has ", describe(updater), ", but the file has ", setup);

  Saved saved{field(archive, "tensors").toTensorVector(), updater.scaler(), field(archive, "updates").toInt()};
  for (size_t i = 0; i < state.size() && i < saved.tensors.size(); ++i) {
    TORCH_CHECK(describe(state[i]) == describe(saved.tensors[i]), "tensor ", i, " must be ", describe(state[i]),
                ", but in the file it is ", describe(saved.tensors[i]));
  }
  TORCH_CHECK(saved.tensors.size() == state.size(), "the engine has ", state.size(),
              " parameters, masters and buffers, but the file has ", saved.tensors.size());
  saved.scaler.restore({field(archive, "scale").toDouble(), field(archive, "clean_steps").toInt()});
  return saved;
}

// An optimizer can only load into itself, and may fail halfway. So it tries with its own state and groups set aside.
void check_loads(torch::optim::Optimizer& optimizer, InputArchive& archive) {
  std::vector<torch::optim::OptimizerParamGroup> groups = optimizer.param_groups();
  optimizer.param_groups().swap(groups);
  auto state = std::exchange(optimizer.state(), {});
  const auto put_back = c10::make_scope_exit([&] {
    optimizer.state() = std::move(state);
    optimizer.param_groups().swap(groups);
  });
  optimizer.load(archive);
}

}  // namespace

std::vector<at::Tensor> model_state(const MasterWeights& weights, const std::vector<at::Tensor>& buffers) {
  std::vector<at::Tensor> state;
  for (const at::Tensor& parameter : weights.parameters()) state.push_back(parameter.detach());
  for (size_t i = 0; i < weights.masters().size(); ++i) {
    if (!weights.masters()[i].is_same(weights.parameters()[i])) state.push_back(weights.masters()[i].detach());
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    TORCH_CHECK_VALUE(buffers[i].defined(), "Engine: a buffer must be defined, but buffers[", i, "] is not");
    state.push_back(buffers[i].detach());
  }
  return state;
}

void save_checkpoint(const GroupHandle& replicas, const GroupHandle& tensor, const std::filesystem::path& path,
                     const Updater& updater, const std::vector<at::Tensor>& buffers) {
  const std::vector<at::Tensor> state = model_state(updater.weights(), buffers);
  const std::filesystem::path own = file_of(path, tensor);
  const auto on_first_replica = [&](const std::function<void()>& work) {
    succeed_together(*product_group(replicas, tensor), c10::str("save: cannot write ", own), state.front().device(),
                     [&] {
                       if (replicas->getRank() == 0) work();
                     });
  };
  // No tensor rank replaces its file until all have written theirs.
  std::optional<AtomicFile> file;
  on_first_replica([&] { write(file.emplace(own), updater, state); });
  on_first_replica([&] { file->commit(); });
}

void load_checkpoint(const GroupHandle& replicas, const GroupHandle& tensor, const std::filesystem::path& path,
                     Updater& updater, const std::vector<at::Tensor>& buffers) {
  const std::vector<at::Tensor> state = model_state(updater.weights(), buffers);
  const at::Device device = state.front().device();

  Saved saved{{}, updater.scaler()};
  InputArchive optimizer_state;
  const GroupHandle all = product_group(replicas, tensor);
  succeed_together(*all, c10::str("load: cannot use ", file_of(path, tensor)), device, [&] {
    InputArchive archive = open(file_of(path, tensor), device);
    saved = read_matching(archive, updater, state);
    archive.read("optimizer", optimizer_state);
    check_loads(updater.optimizer(), optimizer_state);
  });
  const std::string position = c10::str(saved.updates, " updates and scale ", saved.scaler.scale());
  TORCH_CHECK(same_on_all_ranks(*all, position, device),
              "load: all ranks must read the same checkpoint, but they differ; that of rank ", all->getRank(), " has ",
              position);

  // Loading would keep the state of a parameter for which the file has none.
  updater.optimizer().state().clear();
  updater.optimizer().load(optimizer_state);
  for (size_t i = 0; i < state.size(); ++i) state[i].copy_(saved.tensors[i]);
  updater.weights().adopt_changes();
  updater.restore(saved.scaler, saved.updates);
}

}  // namespace isoloss::engine
