// How a batch of maps is cut into blocks for a sweep (sweep.cuh).
#pragma once

#include <algorithm>

#include "common/divisor.h"

namespace crowdops {

// Elements of a wide access along the pixels. Four, also for 16-bit types, since 8 divides few maps (50×50).
constexpr int kPixelVector = 4;

// A block takes `slots` threads across the channels, and one of `splits` runs of `span` pixels of one image.
// The cut depends on the shape alone, so sums are taken in the same order on every GPU.
struct Tiling {
  int images, channels, pixels;
  Divisor slots, tiles, splits;
  int span;

  // Partial sums that a sweep leaves for each channel, ordered by image.
  CROWDOPS_HOST_DEVICE int parts() const { return images * splits; }
  CROWDOPS_HOST_DEVICE int64_t blocks() const { return int64_t(parts()) * tiles; }
};

// What picks the instance of a sweeping kernel.
struct Format {
  DType dtype;
  bool last;         // channels_last
  bool wide = true;  // vector accesses

  int vector() const { return !wide ? 1 : last ? vector_of(dtype) : kPixelVector; }

  // Gives up vector accesses unless all of `maps`, null ones aside, allow them.
  Format& fit(Shape shape, std::initializer_list<Map> maps) {
    for (const Map& map : maps) {
      const int64_t run = last ? shape.channels : shape.pixels(), step = last ? map.pixel : map.channel;
      if (map.data) wide = wide && aligned(map.data, dtype, vector(), {run, step, map.image});
    }
    return *this;
  }

  // A thread gets at least `least_steps` vectors: as many as its kernel has in flight.
  Tiling tile(Shape shape, int least_steps = 4) const {
    constexpr int kBlocks = 2048;
    const int v = vector(), across = last ? shape.channels / v : shape.channels;
    const int slots = last ? power_of_two(across, wide ? 8 : kWarp) : kThreads / kWarp;
    const int tiles = ceil_div(across, slots), step = kThreads / slots * (last ? 1 : v);
    const int wanted = static_cast<int>(ceil_div(int64_t(kBlocks), int64_t(shape.images) * tiles));
    const int span = step * std::max(least_steps, ceil_div(ceil_div(shape.pixels(), wanted), step));
    return {shape.images, shape.channels, shape.pixels(), slots, tiles, ceil_div(shape.pixels(), span), span};
  }
};

}  // namespace crowdops
