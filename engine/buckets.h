#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace isoloss::engine {

// Tensors of one dtype that travel as one flat buffer.
using Bucket = std::vector<at::Tensor>;

// Buckets of at most `max_bytes`. A larger tensor has one to itself.
std::vector<Bucket> buckets_of(const std::vector<at::Tensor>& tensors, int64_t max_bytes);

// Uninitialized room for the bucket.
at::Tensor flat_buffer(const Bucket& bucket);

// Views of consecutive, aligned parts of `flat`, shaped like the bucket's tensors.
std::vector<at::Tensor> views_of(const at::Tensor& flat, const Bucket& bucket);

}  // namespace isoloss::engine
