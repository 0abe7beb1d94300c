#pragma once

// The part of CUDA's language and runtime that the kernels use, under CUDA's own names.
// NOLINTBEGIN(readability-identifier-naming)
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>

#include "../simt.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define dynamic_shared (*running_shared)
#define threadIdx (::isoloss::simt::place.thread)
#define blockIdx (::isoloss::simt::place.block)
#define __syncthreads() ::isoloss::simt::barrier(__FILE__, __LINE__)
#define __trap() ::isoloss::simt::trap()
#define printf ::isoloss::simt::print

// What softmax.cuh has as an instruction, which gives 0 for subnormal results.
inline float exp2_flushed(float x) { return x < -126 ? 0 : std::exp2(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }

inline const isoloss::simt::Index& blockDim = isoloss::simt::place.block_size;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline uint4 __ldcs(const uint4* from) { return *from; }
inline uint4 __ldcg(const uint4* from) { return *from; }
inline void __stcs(uint4* to, uint4 value) { *to = value; }
inline void __stcg(uint4* to, uint4 value) { *to = value; }

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = isoloss::simt::shuffle_xor(bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrReservedSharedMemoryPerBlock,
  cudaDevAttrClusterLaunch
};
enum cudaLaunchAttributeID { cudaLaunchAttributeIgnore, cudaLaunchAttributeClusterDimension };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    isoloss::simt::Index clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  isoloss::simt::Index gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const isoloss::simt::Gpu& gpu = isoloss::simt::gpu;
  const int values[] = {gpu.shared_limit, gpu.shared_limit + 1024, 1024, gpu.has_clusters ? 1 : 0};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Args>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Args)) {
  attributes->ptxVersion = __CUDA_ARCH__ / 10;
  return cudaSuccess;
}

template <class Args>
size_t& allowed_shared(void (*kernel)(Args)) {
  thread_local std::map<void (*)(Args), size_t> allowed;
  return allowed.emplace(kernel, 48 << 10).first->second;
}

template <class Args>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Args), cudaFuncAttribute, int bytes) {
  allowed_shared(kernel) = bytes;
  return bytes <= isoloss::simt::gpu.shared_limit ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args), const Args& args) {
  const auto& [grid, block, shared, stream, attributes, attribute_count] = *config;
  const unsigned cluster = attribute_count == 0 ? 1 : attributes->val.clusterDim.x;
  if (cluster > (isoloss::simt::gpu.has_clusters ? 8 : 1) || grid.x % cluster != 0) return cudaErrorInvalidValue;
  const bool is_flat = grid.y == 1 && grid.z == 1 && block.y == 1 && block.z == 1;
  if (!is_flat || grid.x == 0 || block.x == 0 || block.x > 1024 || shared > allowed_shared(kernel)) {
    return cudaErrorInvalidValue;
  }
  isoloss::simt::launch(grid.x, cluster, block.x, shared, [&] { kernel(args); });
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming)
