// Bilinear samples: making one from an offset, and reading its corners. Corner j is row j / 2, column j % 2.
#pragma once

#include "common/vector.cuh"
#include "deform_conv2d/deform_conv2d.h"

namespace crowdops {

// One axis of a sample. Position and offset are never added in floating point, which would flip cells on large maps.
struct Placement {
  int cell;
  float fraction;
  unsigned sides;  // bit 0: `cell` is on the image; bit 1: `cell + 1` is

  __device__ __forceinline__ Placement(int position, float offset, int size) {
    constexpr float kFar = 1 << 30;
    const float whole = floorf(offset);
    const bool near = fabsf(whole) < kFar;
    cell = near ? position + int(whole) : -2;
    // A NaN stays one, and reaches the output through the weights of corners that read as zero.
    fraction = near || isnan(offset) ? offset - whole : 0.f;
    sides = (unsigned(cell) < unsigned(size)) | (unsigned(cell + 1) < unsigned(size)) << 1;
  }
};

struct Located {
  Sample sample;
  int cell;  // of those that touch the image, or -1
};

__device__ __forceinline__ Located locate_tap(const Geometry& g, int pixel, int tap, float dy, float dx, float mask) {
  const Placement y(g.y.position(pixel / g.x.out_size, tap / g.x.kernel), dy, g.y.size);
  const Placement x(g.x.position(pixel % g.x.out_size, tap % g.x.kernel), dx, g.x.size);
  const unsigned corners = (y.sides & 1 ? x.sides : 0) | (y.sides & 2 ? x.sides << 2 : 0);
  if (!corners) return {{0, y.fraction, x.fraction, mask}, -1};
  const unsigned last = (y.cell + 1) * g.x.size + x.cell + 1;
  return {{last << 4 | corners, y.fraction, x.fraction, mask}, (y.cell + 1) * (g.x.size + 1) + x.cell + 1};
}

template <class Record>
__device__ __forceinline__ float corner_weight(const Record& sample, int j) {
  return (j / 2 ? sample.fy : 1.f - sample.fy) * sample.mask * (j % 2 ? sample.fx : 1.f - sample.fx);
}

// One channel of one image's rows. The strides are in bytes, so that an address is one multiply-add.
template <class T>
struct Column {
  char* data;
  int pixel, tap;

  __device__ __forceinline__ Column(const Rows& rows, int64_t first_pixel, int element)
      : data(reinterpret_cast<char*>(static_cast<T*>(rows.data) + (first_pixel * rows.pixel + element))),
        pixel(rows.pixel * int(sizeof(T))),
        tap(rows.tap * int(sizeof(T))) {}

  __device__ __forceinline__ Column(const Rows& rows, const Divisor& width, int64_t first_pixel, int channel)
      : Column(rows, first_pixel, channel / width * rows.group + channel % width) {}

  __device__ __forceinline__ T* at(int p, int k) const {
    return reinterpret_cast<T*>(data + int64_t(k) * tap + int64_t(p) * pixel);
  }
};

template <class A>
struct Corners {
  Pack<typename A::T, A::V> of[4];

  Corners() = default;

  // Those off the image read as zero.
  __device__ __forceinline__ Corners(const Column<typename A::T>& in, int map_width, const Sample& sample, int tap) {
    const int first = int(sample.corner >> 4) - map_width - 1;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      of[j] = {};
      if (sample.corner >> j & 1) of[j] = load<A::V>(in.at(first + j / 2 * map_width + j % 2, tap));
    }
  }

  __device__ __forceinline__ void add_to(Floats<A::V>& sum, const Sample& sample) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) sum.add(corner_weight(sample, j), of[j].floats());
  }
};

template <class A>
__device__ __forceinline__ Floats<A::V> scale_of(const Pass& p, int tap, int channel) {
  return load<A::V>(static_cast<const typename A::T*>(p.scale) + tap * p.channels + channel).floats();
}

}  // namespace crowdops
