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
__device__ __forceinline__ Span overlapped(int i, const Divisor& from, int to) {
  return {int(int64_t(i) * to / from), int(ceil_div(int64_t(i + 1) * to, from))};
}

template <Filter F>
struct Bins;

template <>
struct Bins<Filter::Box> {
  const Binning& axis;

  __device__ __forceinline__ Span pixels_of(int bin) const { return overlapped(bin, axis.bins, axis.size); }
  __device__ __forceinline__ Span bins_of(int pixel) const { return overlapped(pixel, axis.size, axis.bins); }
  __device__ __forceinline__ float weight(int bin, int) const { return reciprocal(pixels_of(bin).count()); }
};

// Pixel p lies at bin p · (bins - 1) / size_gaps.
template <>
struct Bins<Filter::Tent> {
  const Binning& axis;

  __device__ __forceinline__ Span pixels_of(int bin) const {
    if (axis.bins == 1) return {0, axis.size};
    const int64_t end = ceil_div(int64_t(bin + 1) * axis.size_gaps, axis.bin_gaps);
    const int first = bin == 0 ? 0 : int64_t(bin - 1) * axis.size_gaps / axis.bin_gaps + 1;
    return {first, end < axis.size ? int(end) : int(axis.size)};
  }

  __device__ __forceinline__ Span bins_of(int pixel) const {
    const int64_t place = int64_t(pixel) * (axis.bins - 1);
    const int first = place / axis.size_gaps;
    return {first, first + (distance(first, pixel) == 0 ? 1 : 2)};
  }

  __device__ __forceinline__ float weight(int bin, int pixel) const {
    return 1.f - fabsf(float(distance(bin, pixel))) * reciprocal(int(axis.size_gaps));
  }

  // In units of 1 / size_gaps. The products may wrap; their difference is small.
  __device__ __forceinline__ int distance(unsigned bin, unsigned pixel) const {
    return pixel * (axis.bins - 1) - bin * int(axis.size_gaps);
  }
};

}  // namespace crowdops
