// Deformable convolution as matrix products and gathers, all in channels_last.
//
// Tap k reads its input through a sparse matrix S_k with four entries a row. These kernels apply S_k (gather), its
// transpose (pull) and its derivative (slopes); algorithms.h puts them on either side of the weights.
#pragma once

#include "common/tiling.h"

namespace crowdops {

// Of (height + 1) · (width + 1), so that a Sample's corner fits 28 bits.
constexpr int64_t kMostCells = int64_t(1) << 28;

struct Axis {
  Divisor size, out_size, kernel, stride;
  int padding, dilation;

  // Where tap `tap` of output `out` lies before it is moved.
  CROWDOPS_HOST_DEVICE int position(int out, int tap) const { return out * stride - padding + tap * dilation; }
};

struct Geometry {
  Axis y, x;
  int offset_groups;
  Divisor taps, samples;  // of one output pixel
  Divisor in_pixels, out_pixels;
  Divisor cells;  // that touch the image

  Geometry() = default;
  Geometry(Axis y, Axis x, int offset_groups = 1)
      : y(y),
        x(x),
        offset_groups(offset_groups),
        taps(y.kernel * x.kernel),
        samples(offset_groups * taps),
        in_pixels(y.size * x.size),
        out_pixels(y.out_size * x.out_size),
        cells((y.size + 1) * (x.size + 1)) {}
};

// Where one tap of one output pixel reads. Tables of them are (images, out_pixels, samples).
struct alignas(16) Sample {
  uint32_t corner;  // the low 4 bits say which corners are on the image; above them, the bottom right one's pixel
  float fy, fx, mask;
};

// The same sample as a node in the list of all that land in one cell. `next` is an output pixel, or -1.
struct alignas(16) Link {
  int next;
  float fy, fx, mask;
};

// Offsets, masks or their gradients, in their own dtype and layout.
struct Planes {
  Any array;
  int64_t image, channel, pixel;

  CROWDOPS_HOST_DEVICE int64_t at(int n, int c, int p) const { return n * image + c * channel + p * pixel; }
};

struct Tables {
  Sample* samples;
  Link* links;  // null where nothing will be pulled
  int* heads;   // (images, cells, samples): the first node of each list
};

struct Locate {
  Geometry geometry;
  int images;
  Planes offset, mask;
  Tables tables;
};
void locate(const Locate& params, Stream stream);

// A row for each pixel. With `tap` = 0 all taps share one set of channels, and a kernel that writes sums them.
struct Rows {
  void* data;
  int pixel, tap, group;  // strides; a group is `Pass::width` channels
};

// Some channels of some images.
struct Pass {
  Geometry geometry;
  DType dtype;
  int images, first_channel, channels;
  Divisor width, offset_group_channels;
  Rows in, out;       // of the input's and of the output's pixels
  const void* scale;  // depthwise weights (taps, channels), or null
  Any bias;
  Tables tables;
  Divisor lanes;  // set by a launcher: the threads of one pixel, or of one sample

  bool wide() const {
    const auto fits = [&](const Rows& r) {
      return aligned(r.data, dtype, vector_of(dtype), {r.pixel, r.tap, r.group});
    };
    return fits(in) && fits(out) &&
           aligned(scale, dtype, vector_of(dtype), {first_channel, channels, width, offset_group_channels});
  }
};

// out = S · in
void gather(Pass pass, Stream stream);

// in = Sᵀ · out
void pull(Pass pass, Stream stream);

struct alignas(16) Slope {
  float dy, dx, mask, unused;
};

// The gradients of offsets and masks, with `pass.out` the gradient of what `gather` would write.
struct Slopes {
  Pass pass;
  const Slope* before;  // the sums of earlier passes over other channels, or null
  Slope* after;         // or null, to write the gradients themselves
  Planes grad_offset, grad_mask;
};
void slopes(Slopes params, Stream stream);

// partial[tap][channel][part] = Σ pass.out · (S_tap · pass.in): the gradient of depthwise weights.
struct DepthwiseSums {
  Pass pass;
  Tiling tiling;
  float* partial;
};
void depthwise_sums(const DepthwiseSums& params, Stream stream);

}  // namespace crowdops
