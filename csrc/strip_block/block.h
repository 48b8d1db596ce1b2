// The strip block's checked arguments, and the steps that its forward and backward share.
//
// The two 1×1 convolutions at the start are one. It and the last run in the caller's layout; all between them is
// channels_last, so an NCHW block transposes only maps of half its width.
#pragma once

#include <array>

#include "norm_act/norms.h"
#include "strip_block/strip_block.h"

namespace crowdops {

// In the order of LAYERS in crowdops/reference/strip_block.py.
enum Layer { kToA, kToB, kLocal, kFine, kCoarse, kAcross, kDown, kFromA, kFromB, kMerge, kLayers };

// The operator's tensors are x and then, for each of these, one a layer. The last two come with frozen norms only.
enum Role { kWeight, kScale, kShift, kMean, kVariance };
constexpr int argument(Role role, int layer) { return 1 + role * kLayers + layer; }

// The forward's outputs. A "raw" map is a convolution's result before its norm; four pooled ones follow each other.
enum Kept {
  kY,
  kStatistics,
  kRawEntry,
  kA,
  kB,
  kRawLocal,
  kJoinedA,
  kJoinedB,
  kRawA,
  kRawB,
  kPooled,
  kRawPooled = kPooled + 4,
  kBoth = kRawPooled + 4,
  kRawMerge,
  kKept
};

struct Block {
  Call& call;
  const Tensors& tensors;
  Shape outer, inner, pooled[4];
  Format format;
  bool frozen;
  float eps;
  Tensor x;
  std::array<MaybeTensor, kLayers> weights;  // in x's dtype, arranged for cuDNN; kToA's holds kToB's too
  float* statistics = nullptr;

  Block(Call& call, const Tensors& tensors, Sizes pool_size, double eps);

  int statistics_pitch() const { return frozen ? 0 : kMerge * inner.channels + outer.channels; }
  Shape both() const { return {inner.images, 2 * inner.channels, inner.height, inner.width}; }
  Format inside() const { return {format.dtype, true}; }
  Tensor empty(Shape shape) const { return call.empty(shape, format.dtype, true); }

  // Where `layer`'s weights lie in one of `weights`, or in its gradient.
  Filters filters(int layer, const Tensor& arranged) const {
    return filters_of(arranged, layer == kToB ? inner.channels : 0);
  }
  FilterCopy copy(int layer, Filters from, Filters to) const;

  // `layer`'s norm of `raw`, with no output yet.
  NormJob norm(int layer, Map raw, bool relu) const;

  // All four poolings of `a` and `b` into `bins`, or with gates the backward of the four upsamplings.
  void shrink(Filter filter, Map a, Map b, const Tensor* bins, Map gate_a = {}, Map gate_b = {}) const;

  // a = full + the first two of `small`; b = the other two.
  void expand(Filter filter, const NormJob& full, const NormJob* small, Map a, Map b) const;
};

// A dense channels_last map, from `channel` on.
inline Map inner_map(const Tensor& maps, int channel = 0) { return map_of(maps, true, channel); }

}  // namespace crowdops
