// One axis of a pooling or an upsampling, as a sparse matrix between `size` pixels and `bins` bins.
//
// Each filter tells the pixels of a bin and the bins of a pixel, so both directions are gathers. The ranges are
// worked out in integers, and therefore exact.
#pragma once

#include "common/vector.cuh"
#include "strip_pool/strip_pool.h"

namespace crowdops {

struct Span {
  int first, end;
  __device__ __forceinline__ int count() const { return end - first; }
};

// From floor(i · to / from) to ceil((i + 1) · to / from).
__device__ __forceinline__ Span overlapped(int i, int from, int to) {
  if (from == to) return {i, i + 1};
  return {int(int64_t(i) * to / from), int(ceil_div(int64_t(i + 1) * to, from))};
}

template <Filter F>
struct Bins;

template <>
struct Bins<Filter::Box> {
  int size, bins;

  __device__ __forceinline__ Span pixels_of(int bin) const { return overlapped(bin, bins, size); }
  __device__ __forceinline__ Span bins_of(int pixel) const { return overlapped(pixel, size, bins); }
  __device__ __forceinline__ float weight(int bin, int) const { return 1.f / pixels_of(bin).count(); }
};

// Pixel p lies at bin p · (bins - 1) / gaps().
template <>
struct Bins<Filter::Tent> {
  int size, bins;

  __device__ __forceinline__ int64_t gaps() const { return max(size - 1, 1); }

  __device__ __forceinline__ Span pixels_of(int bin) const {
    if (bins == 1) return {0, size};
    const int64_t end = ceil_div((bin + 1) * gaps(), bins - 1);
    return {bin == 0 ? 0 : int((bin - 1) * gaps() / (bins - 1)) + 1, end < size ? int(end) : size};
  }

  __device__ __forceinline__ Span bins_of(int pixel) const {
    const int64_t place = int64_t(pixel) * (bins - 1), first = place / gaps();
    return {int(first), int(first) + (first * gaps() == place ? 1 : 2)};
  }

  __device__ __forceinline__ float weight(int bin, int pixel) const {
    const int distance = int64_t(pixel) * (bins - 1) - bin * gaps();
    return 1.f - fabsf(float(distance)) * (1.f / int(gaps()));
  }
};

}  // namespace crowdops
