#include "isoloss/kernels/torch/pack.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>
#include <torch/library.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "isoloss/kernels/torch/devices.h"

// A message is a header of int64 words and then each tensor's elements, all padded with zeros to kAlignment. The header
// holds its own number of words, and for each tensor either kUndefined or its dtype, requires_grad, rank and sizes.
namespace isoloss::ops {
namespace {

constexpr int64_t kAlignment = 16;  // the widest element, so that ATen can view any part in its dtype
constexpr int64_t kWord = sizeof(int64_t);
constexpr int64_t kUndefined = -1;

int64_t padded(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

kernels::StridedLayout layout_of(const at::Tensor& tensor) {
  return {{tensor.sizes().data(), tensor.sizes().size()},
          {tensor.strides().data(), tensor.strides().size()},
          tensor.element_size()};
}

at::Tensor part_like(const at::Tensor& tensor, const at::Tensor& message, int64_t offset) {
  return message.narrow(0, offset, bytes_of(tensor)).view(tensor.scalar_type()).view(tensor.sizes());
}

// Both return the offset of the next part.
int64_t write(const at::Tensor& tensor, const at::Tensor& message, int64_t offset) {
  const int64_t bytes = bytes_of(tensor);
  if (bytes == 0) return offset;
  // Conjugation, negation and being all zero can be flags that the memory does not show.
  if (has_kernels(message.device()) && tensor.device() == message.device() && !tensor.is_conj() && !tensor.is_neg() &&
      !tensor._is_zerotensor()) {
    const OnDevice device("pack", message.device());
    device->pack.pack(static_cast<const std::byte*>(tensor.const_data_ptr()), layout_of(tensor),
                      static_cast<std::byte*>(message.mutable_data_ptr()) + offset, device.queue());
  } else {
    part_like(tensor, message, offset).copy_(tensor);
  }
  if (padded(bytes) > bytes) message.narrow(0, offset + bytes, padded(bytes) - bytes).zero_();
  return offset + padded(bytes);
}

int64_t read(const at::Tensor& message, int64_t offset, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return offset;
  if (has_kernels(message.device())) {
    const OnDevice device("unpack", message.device());
    device->pack.unpack(static_cast<const std::byte*>(message.const_data_ptr()) + offset, layout_of(tensor),
                        static_cast<std::byte*>(tensor.mutable_data_ptr()), device.queue());
  } else {
    tensor.copy_(part_like(tensor, message, offset));
  }
  return offset + padded(bytes_of(tensor));
}

void check_intact(bool intact, const at::Tensor& message) {
  TORCH_CHECK_VALUE(intact, "unpack: the message must come from `pack`, but its header does not describe its ",
                    message.numel(), " bytes");
}

std::vector<int64_t> first_words(const at::Tensor& message, int64_t count) {
  check_intact(count >= 1 && count <= message.numel() / kWord, message);
  std::vector<int64_t> words(count);
  std::memcpy(words.data(), message.narrow(0, 0, count * kWord).cpu().const_data_ptr(), count * kWord);
  return words;
}

}  // namespace

at::Tensor pack(at::TensorList tensors, at::Device device) {
  const c10::NoGradGuard no_grad;
  std::vector<int64_t> header{0};
  int64_t payload = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.defined()) {
      header.push_back(kUndefined);
      continue;
    }
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                      "pack: a tensor must not be sparse, nested or quantized, but tensors[", i, "] is ",
                      tensor.toString());
    header.insert(header.end(), {static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad(), tensor.dim()});
    header.insert(header.end(), tensor.sizes().begin(), tensor.sizes().end());
    payload += padded(bytes_of(tensor));
  }
  header[0] = std::ssize(header);

  const at::Tensor message = at::empty({padded(header[0] * kWord) + payload}, at::device(device).dtype(at::kByte));
  // A copy from pageable memory would wait for all that is on the device's stream.
  const at::Tensor words = at::tensor(header);
  int64_t offset =
      write(device.is_cuda() ? words.pin_memory().to(device, at::kLong, /*non_blocking=*/true) : words, message, 0);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) offset = write(tensor, message, offset);
  }
  return message;
}

std::vector<at::Tensor> unpack(const at::Tensor& message) {
  TORCH_CHECK_VALUE(message.defined() && message.scalar_type() == at::kByte && message.dim() == 1 &&
                        message.layout() == at::kStrided && message.is_contiguous(),
                    "unpack: the message must be a contiguous vector of bytes, but is ", message.toString(),
                    message.sizes());
  const std::vector<int64_t> header = first_words(message, first_words(message, 1)[0]);
  size_t position = 1;
  const auto next_word = [&](int64_t low, int64_t high) {
    check_intact(position < header.size() && header[position] >= low && header[position] <= high, message);
    return header[position++];
  };

  std::vector<at::Tensor> tensors;
  int64_t offset = padded(header[0] * kWord);
  while (position < header.size()) {
    at::Tensor& tensor = tensors.emplace_back();
    const int64_t code = next_word(kUndefined, static_cast<int64_t>(at::ScalarType::Undefined) - 1);
    if (code == kUndefined) continue;
    const auto dtype = static_cast<at::ScalarType>(code);
    const bool requires_grad = next_word(0, 1);
    std::vector<int64_t> sizes(next_word(0, header[0]));
    uint64_t bytes = c10::elementSize(dtype);
    bool overflowed = false;
    for (int64_t& size : sizes) {
      size = next_word(0, INT64_MAX);
      overflowed |= c10::mul_overflows(bytes, static_cast<uint64_t>(size), &bytes);
    }
    check_intact(!overflowed && offset <= message.numel() && bytes <= static_cast<uint64_t>(message.numel() - offset),
                 message);
    tensor = at::empty(sizes, message.options().dtype(dtype));
    offset = read(message, offset, tensor);
    if (requires_grad) tensor.requires_grad_();
  }
  check_intact(offset == message.numel(), message);
  return tensors;
}

// So that scripts/gpu-check can reach them.
TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  // They read memory, so a tracer must not look into them.
  constexpr auto kOpaque = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("pack(Tensor[] tensors, Device device) -> Tensor", torch::dispatch(kOpaque, pack));
  library.def("unpack(Tensor message) -> Tensor[]", torch::dispatch(kOpaque, unpack));
}

}  // namespace isoloss::ops
