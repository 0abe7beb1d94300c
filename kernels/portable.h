#pragma once

// Marks the scalar code that the CPU and the CUDA kernels share.
#ifdef __CUDACC__
#define ISOLOSS_PORTABLE __host__ __device__ __forceinline__
#else
#define ISOLOSS_PORTABLE inline
#endif
