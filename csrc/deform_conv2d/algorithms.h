// Sampling acts on pixels and the weights act on channels, so the two commute. Three orders:
//
//   project first  Z = x·W, y = Σ_k S_k Z_k     where the output is the narrower side
//   sample first   y = [S_k x]·W                otherwise, and with groups or offset groups
//   depthwise      y = Σ_k w_k ∘ S_k x          with no product and no buffer at all
#pragma once

#include <functional>

#include "common/tensor.h"
#include "deform_conv2d/deform_conv2d.h"
#include "deform_conv2d/plan.h"

namespace crowdops {

// A checked convolution. `x` and every other map here is dense and channels_last.
struct Convolution {
  Call& call;
  Shape in, out;
  Format format;  // of the caller's input
  Geometry geometry;
  int groups;
  int64_t workspace;  // bytes
  Tensor x, weight;
  Any bias;
  Tables tables = {};

  Convolution(Call& call, const Tensor& input, const Tensor& weight, const MaybeTensor& bias, Sizes stride,
              Sizes padding, Sizes dilation, int64_t workspace);

  // Sets aside the tables; `pulling` adds the lists.
  void make_tables(bool pulling);

  // The pass of the channels `piece`, out of `channels`, over the images `batch`, without its rows.
  Pass pass(Range batch, Range piece, int channels) const;

  // The channels `piece` of the images `batch` of `maps`, shared by all taps, in groups of `width`.
  static Rows rows(const Tensor& maps, Range batch, Range piece, int width);

  // A result in the layout of the caller's input.
  MaybeTensor as_input(const MaybeTensor& maps) const { return maps ? call.dense(*maps, format.last) : maps; }

  int64_t first_sample(Range batch) const { return int64_t(batch.first) * geometry.out_pixels * geometry.samples; }
};

// What a backward pass is to make; whatever is absent is not computed.
struct Gradients {
  Tensor grad;  // of the output
  MaybeTensor x, weight;
  Planes offset = {}, mask = {};
  Slope* slopes = nullptr;  // takes the gradients of offset and mask in place of those planes

  bool need_slopes() const { return offset.array.data || mask.array.data || slopes; }
};

// Checks `grad`, makes the bias's gradient from it, and sets aside room for the input's.
Gradients begin_backward(const Convolution& convolution, const Tensor& grad, bool need_x,
                         const MaybeTensor& grad_weight, const MaybeTensor& grad_bias);

// Adds up the slopes over the pieces of a plan.
class SlopeSums {
 public:
  SlopeSums(const Convolution& convolution, const Gradients& gradients, size_t pieces);

  // `piece` counts the pieces in the order in which they run.
  void add(const Pass& pass, Range batch, size_t piece) const;

 private:
  const Convolution& convolution_;
  const Gradients& gradients_;
  size_t pieces_;
  Slope* sums_;
};

// A second convolution of the same input, whose outputs ride along in front of each tap's channels of Z.
struct Rider {
  int columns;  // whole vectors; those beyond its outputs are zero
  Tensor weight;
  MaybeTensor grad_weight;
  // Forward: reads its columns of Z, before the gather. Backward: writes their gradient, after the last slopes.
  std::function<void(Rows columns, Range batch)> run;
};

// Returns Z if `keep` asks for it and it was made in one pass.
MaybeTensor project_first(const Convolution& convolution, const Tensor& y, bool keep, const Rider* rider = nullptr);
void project_first_backward(const Convolution& convolution, const Gradients& gradients, const MaybeTensor& kept,
                            const Rider* rider = nullptr);

void sample_first(const Convolution& convolution, const Tensor& y);
void sample_first_backward(const Convolution& convolution, const Gradients& gradients);

void depthwise(const Convolution& convolution, const Tensor& y);
void depthwise_backward(const Convolution& convolution, const Gradients& gradients);

}  // namespace crowdops
