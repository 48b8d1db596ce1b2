// Vector accesses, and the switch from a run-time dtype to a template. Memory holds T; arithmetic is fp32.
#pragma once

#include <cstring>

#include "platform/device.cuh"

namespace crowdops {

template <int N>
struct alignas(N == 2       ? 8
               : N % 4 == 0 ? 16
                            : 4) Floats {
  float value[N];

  __device__ __forceinline__ float& operator[](int i) { return value[i]; }
  __device__ __forceinline__ float operator[](int i) const { return value[i]; }

  // this += factor · other
  __device__ __forceinline__ void add(float factor, const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) value[i] += factor * other[i];
  }

  __device__ __forceinline__ float sum() const {
    float total = value[0];
#pragma unroll
    for (int i = 1; i < N; ++i) total += value[i];
    return total;
  }
};

// {f(0), ..., f(N - 1)}
template <int N, class F>
__device__ __forceinline__ Floats<N> make_floats(F f) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = f(i);
  return result;
}

template <int Bytes>
using Word =
    std::conditional_t<Bytes == 16, uint4,
                       std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// V elements as they lie in memory, so that a load in flight holds few registers.
template <class T, int V>
struct Pack {
  Word<sizeof(T) * V> bits;

  __device__ __forceinline__ Floats<V> floats() const {
    Floats<V> result;
    if constexpr (sizeof(T) == 4) {
      memcpy(&result, &bits, sizeof bits);
    } else if constexpr (V == 1) {
      result[0] = unpack_pair<T>(bits).x;
    } else {
      uint32_t pairs[V / 2];
      memcpy(pairs, &bits, sizeof bits);
#pragma unroll
      for (int i = 0; i < V / 2; ++i) {
        const float2 pair = unpack_pair<T>(pairs[i]);
        result[2 * i] = pair.x, result[2 * i + 1] = pair.y;
      }
    }
    return result;
  }
};

template <int V, class T>
__device__ __forceinline__ Pack<T, V> load(const T* address) {
  return {read_global<Word<sizeof(T) * V>>(address)};
}

template <class T, int V>
__device__ __forceinline__ void store(T* address, const Floats<V>& values) {
  Word<sizeof(T) * V> bits;
  if constexpr (sizeof(T) == 4) {
    memcpy(&bits, &values, sizeof bits);
  } else if constexpr (V == 1) {
    bits = static_cast<uint16_t>(pack_pair<T>(values[0], 0.f));
  } else {
    uint32_t pairs[V / 2];
#pragma unroll
    for (int i = 0; i < V / 2; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    memcpy(&bits, pairs, sizeof bits);
  }
  write_global(address, bits);
}

template <class T>
__device__ __forceinline__ float get(const T* data, int64_t index) {
  return load<1>(data + index).floats()[0];
}

template <class T>
__device__ __forceinline__ void put(T* data, int64_t index, float value) {
  store(data + index, Floats<1>{value});
}

// An element of an `Any` as it was loaded: several can be in flight before the first is looked at.
struct Pending {
  uint32_t bits;
  DType dtype;

  __device__ __forceinline__ Pending(Any array, int64_t index) : bits(0), dtype(array.dtype) {
    if (array.data && dtype == DType::Float32) bits = read_global<uint32_t>(static_cast<uint32_t*>(array.data) + index);
    if (array.data && dtype != DType::Float32) bits = read_global<uint16_t>(static_cast<uint16_t*>(array.data) + index);
  }

  __device__ __forceinline__ float value() const {
    if (dtype == DType::Float32) return Pack<float, 1>{bits}.floats()[0];
    return dtype == DType::Float16 ? unpack_pair<Half>(bits).x : unpack_pair<BFloat16>(bits).x;
  }
};

// Zero for a null array.
__device__ __forceinline__ float get(Any array, int64_t index) { return Pending(array, index).value(); }

// Calls f with the array as a typed pointer: one branch for many accesses, which can then be in flight together.
template <class F>
__device__ __forceinline__ void with_elements(Any array, F f) {
  if (array.dtype == DType::Float32) return f(static_cast<float*>(array.data));
  array.dtype == DType::Float16 ? f(static_cast<Half*>(array.data)) : f(static_cast<BFloat16*>(array.data));
}

// Does nothing to a null array: a gradient that nobody asked for.
__device__ __forceinline__ void put(Any array, int64_t index, float value) {
  if (array.data) with_elements(array, [&](auto* elements) { put(elements, index, value); });
}

// A 16-byte struct in one access.
template <class Record>
__device__ __forceinline__ Record load_record(const Record* address) {
  static_assert(sizeof(Record) == 16 && alignof(Record) == 16);
  const uint4 bits = read_global<uint4>(address);
  Record record;
  memcpy(&record, &bits, sizeof record);
  return record;
}

// use(i, fetch(i)) for i = first, first + step, ... below `end`, with `Batch` fetches in flight. The compiler does not
// overlap the loads of a loop by itself; for this to, `fetch` must only load, and leave all arithmetic to `use`.
template <int Batch, class Index, class Fetch, class Use>
__device__ __forceinline__ void pipeline(Index first, Index end, int step, Fetch fetch, Use use) {
#pragma unroll 1
  for (Index at = first; at < end; at += Batch * step) {
    decltype(fetch(at)) fetched[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (at + i * step < end) fetched[i] = fetch(at + i * step);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (at + i * step < end) use(at + i * step, fetched[i]);
    }
  }
}

// Both keep a NaN, as PyTorch does.
__device__ __forceinline__ float relu(float x) { return x < 0.f ? 0.f : x; }
__device__ __forceinline__ float relu_backward(float y, float grad) { return y <= 0.f ? 0.f : grad; }

__device__ __forceinline__ float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

__device__ __forceinline__ int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

inline unsigned blocks_for(int64_t threads) {
  const int64_t blocks = ceil_div(threads, kThreads);
  if (blocks > INT32_MAX) throw std::invalid_argument("crowdops: the input is too large for one launch");
  return static_cast<unsigned>(blocks);
}

// How a kernel accesses its data: V elements of T at a time, along the channels (Last) or along the pixels.
template <class Element, int Vector, bool ChannelsLast = true>
struct Access {
  using T = Element;
  static constexpr int V = Vector;
  static constexpr bool Last = ChannelsLast;
};

// Several vectors, as a `pipeline` fetches them.
template <class A, int N>
struct Packs {
  Pack<typename A::T, A::V> of[N];
};

template <class F>
void with_dtype(DType dtype, F f) {
  if (dtype == DType::Float32) return f(Access<float, 4>{});
  if (dtype == DType::Float16) return f(Access<Half, 8>{});
  f(Access<BFloat16, 8>{});
}

// Calls `f` with 16-byte accesses if `wide`, and with single elements otherwise.
template <class F>
void with_access(DType dtype, bool wide, F f) {
  with_dtype(dtype, [&](auto access) { wide ? f(access) : f(Access<typename decltype(access)::T, 1>{}); });
}

template <class F>
void with_flag(bool flag, F f) {
  flag ? f(std::true_type{}) : f(std::false_type{});
}

}  // namespace crowdops
