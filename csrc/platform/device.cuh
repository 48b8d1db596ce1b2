// Everything that the kernels take from CUDA beyond its language. tests/simt/platform/device.cuh is the host twin.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/types.h"

namespace crowdops {

using Half = __half;
using BFloat16 = __nv_bfloat16;

// Two 16-bit numbers in one register, converted by one instruction where the GPU has it.
template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(&bits));
  } else {
    return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u));
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
}

// 1 / x to within 2 units in the last place, in one instruction.
__device__ __forceinline__ float reciprocal(float x) { return __fdividef(1.f, x); }

// One aligned access of 2 to 16 bytes. What a kernel reads this way, no other thread of it may write.
template <class Word>
__device__ __forceinline__ Word read_global(const void* address) {
  return __ldg(static_cast<const Word*>(address));
}

template <class Word>
__device__ __forceinline__ void write_global(void* address, Word word) {
  *static_cast<Word*>(address) = word;
}

// The block's one instance of `Storage` in shared memory.
template <class Storage>
__device__ __forceinline__ Storage& shared() {
  __shared__ Storage storage;
  return storage;
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("crowdops: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". The kernels were built for another GPU (see `crowdops info`). Rebuild them on this machine with "
        "`pip install --force-reinstall --no-deps --no-cache-dir <source>`, or ask for the slower plain-PyTorch "
        "path with CROWDOPS_REFERENCE=1";
  } else if (status == cudaErrorInsufficientDriver) {
    message += ". Rebuild crowdops with an nvcc no newer than the CUDA version that `nvidia-smi` shows";
  }
  throw std::runtime_error(message);
}

template <class Params>
void launch(void (*kernel)(Params), dim3 grid, int threads, Stream stream, const Params& params) {
  kernel<<<grid, threads, 0, stream>>>(params);
  check_cuda(cudaGetLastError());
}

inline void fill_bytes(void* data, int value, size_t bytes, Stream stream) {
  check_cuda(cudaMemsetAsync(data, value, bytes, stream));
}

}  // namespace crowdops
