// The plain types in which bindings speak to launchers. Strides are in elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#ifdef __CUDACC__
#define CROWDOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CROWDOPS_HOST_DEVICE inline
#endif

struct CUstream_st;

namespace crowdops {

using Stream = CUstream_st*;

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // of a block, unless its kernel says otherwise
constexpr int kMostThreads = 1024;

enum class DType : int { Float32, Float16, BFloat16 };

constexpr int size_of(DType dtype) { return dtype == DType::Float32 ? 4 : 2; }

// Elements in a 16-byte access.
constexpr int vector_of(DType dtype) { return 16 / size_of(dtype); }

// An array whose dtype is looked up at run time: parameters and other data too small to be worth a template.
struct Any {
  void* data = nullptr;
  DType dtype = DType::Float32;

  Any operator+(int64_t elements) const { return {static_cast<char*>(data) + elements * size_of(dtype), dtype}; }
};

// A batch of maps with its pixels numbered by rows. Either `pixel` or `channel` is 1.
struct Map {
  void* data = nullptr;
  int64_t image = 0, channel = 0;
  int pixel = 0;
};

struct Shape {
  int images, channels, height, width;

  CROWDOPS_HOST_DEVICE int pixels() const { return height * width; }
};

// Several small problems for one launch; blockIdx.y picks one.
template <class Job, int Capacity>
struct Jobs {
  Job job[Capacity];
  int count = 0;

  void add(const Job& next) { job[count++] = next; }
  const Job* begin() const { return job; }
  const Job* end() const { return job + count; }
};

template <class A, class B>
CROWDOPS_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// The least power of two that reaches `value`, but at most `limit`.
constexpr int power_of_two(int64_t value, int limit) {
  int power = 1;
  while (power < value && power < limit) power *= 2;
  return power;
}

// Whether accesses of `vector` elements stay aligned when they start at `data` and move by `steps`.
inline bool aligned(const void* data, DType dtype, int vector, std::initializer_list<int64_t> steps) {
  for (int64_t step : steps) {
    if (step % vector) return false;
  }
  return reinterpret_cast<uintptr_t>(data) % (vector * size_of(dtype)) == 0;
}

}  // namespace crowdops
