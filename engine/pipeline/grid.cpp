#include "isoloss/engine/pipeline/grid.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/replicas.h"
#include "isoloss/kernels/torch/pack.h"

namespace isoloss::engine::pipeline {
namespace {

constexpr int kTag = 0;  // messages are told apart by their order alone, as on NCCL

at::Tensor size_message(int64_t size, at::Device device) {
  return at::full({1}, size, at::device(device).dtype(at::kLong));
}

}  // namespace

std::vector<std::string> gather_texts(c10d::ProcessGroup& group, const std::string& text, at::Device device) {
  if (group.getSize() == 1) return {text};
  std::vector<int64_t> sizes;
  for (const at::Tensor& size : all_gather(group, size_message(std::ssize(text), device))) {
    sizes.push_back(size.item<int64_t>());
  }
  std::vector<std::string> texts(sizes.size());
  const int64_t longest = std::ranges::max(sizes);
  if (longest == 0) return texts;

  const at::Tensor padded = at::zeros({longest}, at::kByte);
  std::memcpy(padded.mutable_data_ptr(), text.data(), text.size());
  const std::vector<at::Tensor> all = all_gather(group, padded.to(device));
  for (size_t i = 0; i < all.size(); ++i) {
    texts[i].assign(static_cast<const char*>(all[i].cpu().const_data_ptr()), sizes[i]);
  }
  return texts;
}

Grid::Grid(c10::intrusive_ptr<c10d::ProcessGroup> stages, c10::intrusive_ptr<c10d::ProcessGroup> replicas,
           c10::intrusive_ptr<c10d::ProcessGroup> tensor, at::Device device, const std::string& stage_name)
    : stages_(stages ? std::move(stages) : one_rank_group()),
      replicas_(replicas ? std::move(replicas) : one_rank_group()),
      tensor_(tensor ? std::move(tensor) : one_rank_group()),
      device_(device),
      label_(c10::str("stage ", stage(), stage_name.empty() ? "" : " ('" + stage_name + "')")) {}

void Grid::attempt(const std::string& context, const std::function<void()>& work) {
  if (stopped_) return;
  try {
    return work();
  } catch (const c10::Error& error) {
    failure_ = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure_ = error.what();
  } catch (...) {
    failure_ = "an exception of unknown type";
  }
  stopped_ = true;
  if (!context.empty()) failure_ = context + ": " + failure_;
  if (failure_.empty()) failure_ = label_ + " failed";
  if (replicas_->getSize() > 1) failure_ += c10::str(" (replica ", replicas_->getRank(), ")");
}

void Grid::raise_together(const char* op) {
  stopped_ = false;
  std::string failure = std::exchange(failure_, {});
  for (c10d::ProcessGroup* group : {stages_.get(), replicas_.get(), tensor_.get()}) {
    const std::vector<std::string> all = gather_texts(*group, failure, device_);
    const auto first = std::ranges::find_if_not(all, &std::string::empty);
    if (first != all.end()) failure = *first;
  }
  TORCH_CHECK(failure.empty(), op, ": ", failure);
}

void Grid::together(const char* op, const std::function<void()>& work) {
  attempt("", work);
  raise_together(op);
}

// Shapes may change at any time, so the size goes first. A size of 0 says that the sender has stopped.
void Grid::send(int peer, const std::function<std::vector<at::Tensor>()>& make) {
  std::vector<at::Tensor> message;
  attempt(c10::str(label_, " failed to send to stage ", peer), [&] { message.push_back(ops::pack(make(), device_)); });
  std::vector<at::Tensor> size{size_message(message.empty() ? 0 : message[0].numel(), device_)};
  stages_->send(size, peer, kTag)->wait();
  if (!message.empty()) stages_->send(message, peer, kTag)->wait();
}

void Grid::receive(int peer, const std::function<void(std::vector<at::Tensor>)>& use) {
  std::vector<at::Tensor> size{size_message(0, device_)};
  stages_->recv(size, peer, kTag)->wait();
  const auto bytes = size[0].item<int64_t>();
  if (bytes == 0) {
    stopped_ = true;
    return;
  }
  std::vector<at::Tensor> message{at::empty({bytes}, at::device(device_).dtype(at::kByte))};
  stages_->recv(message, peer, kTag)->wait();
  attempt(c10::str(label_, " failed to receive from stage ", peer), [&] { use(ops::unpack(message[0])); });
}

}  // namespace isoloss::engine::pipeline
