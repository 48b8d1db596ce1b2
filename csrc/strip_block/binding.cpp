// The strip block from end to end, so that each direction is one call from Python.
#include "common/dense_ops.h"
#include "strip_block/block.h"

namespace crowdops {
namespace {

Tensors forward(const Tensors& tensors, Sizes pool_size, double eps) {
  require(!tensors.empty(), "tensors", "begin with x");
  Call call(tensors[0]);
  Block block(call, tensors, pool_size, eps);
  const bool last = block.format.last;
  const int m = block.inner.channels;
  Tensors kept(kKept, block.x);
  kept[kStatistics] = call.empty({3, block.statistics_pitch()});
  block.statistics = floats(kept[kStatistics]);
  const auto conv = [&](int layer, const Tensor& in) { return call.dense(convolve(in, *block.weights[layer]), true); };
  const auto make = [&](int which, Shape shape) { return inner_map(kept[which] = block.empty(shape)); };
  const auto activate = [&](int layer, Map raw, Map out) {
    NormJob job = block.norm(layer, raw, true);
    job.y = out;
    return job;
  };

  const Tensor entry = kept[kRawEntry] = conv(kToA, block.x);
  const Map a = make(kA, block.inner), b = make(kB, block.inner);
  Norms(call, block.inside(), {activate(kToA, inner_map(entry), a), activate(kToB, inner_map(entry, m), b)})
      .measure()
      .apply();

  for (int i = 0; i < 4; ++i) make(kPooled + i, block.pooled[i]);
  block.shrink(Filter::Box, a, b, &kept[kPooled]);
  const NormJob local = block.norm(kLocal, inner_map(kept[kRawLocal] = conv(kLocal, kept[kA])), false);
  NormJob small[4];
  for (int i = 0; i < 4; ++i) {
    small[i] = block.norm(kFine + i, inner_map(kept[kRawPooled + i] = conv(kFine + i, kept[kPooled + i])), false);
  }
  Norms(call, block.inside(), {local, small[0], small[1], small[2], small[3]}).measure();
  block.expand(Filter::Tent, local, small, make(kJoinedA, block.inner), make(kJoinedB, block.inner));

  kept[kRawA] = conv(kFromA, kept[kJoinedA]), kept[kRawB] = conv(kFromB, kept[kJoinedB]);
  const Tensor both = block.empty(block.both());
  Norms(call, block.inside(),
        {activate(kFromA, inner_map(kept[kRawA]), inner_map(both)),
         activate(kFromB, inner_map(kept[kRawB]), inner_map(both, m))})
      .measure()
      .apply();

  kept[kBoth] = call.dense(both, last);
  kept[kRawMerge] = call.dense(convolve(kept[kBoth], *block.weights[kMerge]), last);
  kept[kY] = call.empty(block.outer, block.format.dtype, last);
  NormJob merge = activate(kMerge, map_of(kept[kRawMerge], last), map_of(kept[kY], last));
  merge.residual = map_of(block.x, last);
  Norms(call, block.format, {merge}).measure().apply();
  return kept;
}

// The forward's steps from the last to the first, for as long as something before them needs a gradient.
class Backward {
 public:
  Backward(Block& block, const Tensors& given, int64_t needs) : block_(block), call_(block.call), needs_(needs) {
    require(given.size() == kKept, "kept", "be what the forward returned");
    require(needs >> argument(kMean, 0) == 0, "running statistics", "not need gradients");
    block.statistics = call_.kept(given, kStatistics, {3, block.statistics_pitch()});
    for (int i = 0; i < kKept; ++i) {
      const bool outside = i == kY || i >= kBoth, pooled = i >= kPooled && i < kBoth;
      const Shape shape = pooled                         ? block.pooled[(i - kPooled) % 4]
                          : i == kRawEntry || i == kBoth ? block.both()
                          : outside                      ? block.outer
                                                         : block.inner;
      if (i != kStatistics) call_.expect_maps(given[i], "kept", shape, block.format.dtype);
      kept_.push_back(i == kStatistics ? given[i] : call_.dense(given[i], !outside || block.format.last));
    }
    for (int i = 1; i < argument(kMean, 0); ++i) gradients_[i] = call_.gradient(block.tensors[i], needs, i);
  }

  Tensors run(const Tensor& upstream) {
    call_.expect_maps(upstream, "grad", block_.outer, block_.format.dtype);
    through_layers(call_.dense(upstream, block_.format.last));
    copy_filters(copies_, call_.stream());
    Tensors result;
    for (const MaybeTensor& gradient : gradients_) {
      if (gradient) result.push_back(*gradient);
    }
    return result;
  }

 private:
  void through_layers(const Tensor& grad) {
    const bool last = block_.format.last;
    const int m = block_.inner.channels;
    const Map y = map_of(kept_[kY], last);
    const Tensor raw_merge = call_.empty(block_.outer, block_.format.dtype, last);
    Norms(call_, block_.format,
          {norm(kMerge, map_of(kept_[kRawMerge], last), map_of(grad, last), map_of(raw_merge, last), y)})
        .backward();
    const MaybeTensor both = conv(kMerge, raw_merge, kept_[kBoth], kMerge);
    if (!both) return;

    const Tensor raw_a = block_.empty(block_.inner), raw_b = block_.empty(block_.inner);
    Norms(call_, block_.inside(),
          {norm(kFromA, at(kRawA), inner_map(*both), inner_map(raw_a)),
           norm(kFromB, at(kRawB), inner_map(*both, m), inner_map(raw_b))})
        .backward();
    const MaybeTensor joined_a = conv(kFromA, raw_a, kept_[kJoinedA], kFromA);
    const MaybeTensor joined_b = conv(kFromB, raw_b, kept_[kJoinedB], kFromA);
    if (!joined_a) return;

    Tensors pooled;  // first the gradient after each small norm and then, in place, before it
    for (const Shape& shape : block_.pooled) pooled.push_back(block_.empty(shape));
    block_.shrink(Filter::Tent, inner_map(*joined_a), inner_map(*joined_b), pooled.data(), at(kJoinedA), at(kJoinedB));
    NormJob small[4];
    for (int i = 0; i < 4; ++i) {
      small[i] = norm(kFine + i, at(kRawPooled + i), inner_map(pooled[i]), inner_map(pooled[i]));
      small[i].relu = false;
    }
    const NormJob local = norm(kLocal, at(kRawLocal), inner_map(*joined_a), inner_map(raw_a), at(kJoinedA));
    Norms(call_, block_.inside(), {local, small[0], small[1], small[2], small[3]}).backward();
    const MaybeTensor a = conv(kLocal, raw_a, kept_[kA], kLocal);
    for (int i = 0; i < 4; ++i) {
      pooled[i] = conv(kFine + i, pooled[i], kept_[kPooled + i], kLocal).value_or(pooled[i]);
      small[i].x = inner_map(pooled[i]);
    }
    if (!a) return;

    NormJob full = {block_.inner};
    full.x = inner_map(*a);
    const Map b = inner_map(raw_b);
    block_.expand(Filter::Box, full, small, full.x, b);
    const Tensor entry = block_.empty(block_.both());
    Norms(call_, block_.inside(),
          {norm(kToA, at(kRawEntry), full.x, inner_map(entry)), norm(kToB, at(kRawEntry, m), b, inner_map(entry, m))})
        .backward();
    gradients_[0] = conv(kToA, call_.dense(entry, last), block_.x, kToA);
    if (!gradients_[0]) return;

    ShortcutBackward p = {{}, map_of(grad, last), y, map_of(gradients_[0], last)};
    Format format = block_.format;
    p.tiling = format.fit(block_.outer, {p.grad, p.y, p.grad_x}).tile(block_.outer);
    shortcut_backward(p, format, call_.stream());
  }

  Map at(int which, int channel = 0) const { return inner_map(kept_[which], channel); }

  NormJob norm(int layer, Map raw, Map grad, Map grad_raw, Map gate = {}) const {
    NormJob job = block_.norm(layer, raw, true);
    job.grad = grad, job.grad_x = grad_raw, job.gate = gate;
    job.grad_weight = any(gradients_[argument(kScale, layer)]),
    job.grad_bias = any(gradients_[argument(kShift, layer)]);
    return job;
  }

  // The gradient of the convolution's input, if x or a layer before `stage` needs one.
  MaybeTensor conv(int layer, const Tensor& grad, const Tensor& input, int stage) {
    const int64_t earlier = (1 << stage) - 1;
    const bool need_input = needs_ & (1 | earlier << argument(kWeight, 0) | earlier << argument(kScale, 0) |
                                      earlier << argument(kShift, 0));
    const int end = layer == kToA ? kToB + 1 : layer + 1;  // the first convolution is two layers
    const bool need_weight = gradients_[argument(kWeight, layer)] || gradients_[argument(kWeight, end - 1)];
    const auto found = convolve_backward(grad, input, *block_.weights[layer], need_input, need_weight);
    for (int own = layer; own < end; ++own) {
      if (const MaybeTensor& to = gradients_[argument(kWeight, own)]) {
        copies_.add(block_.copy(own, block_.filters(own, call_.hold(call_.dense(*found.weight))), filters_of(*to)));
      }
    }
    return found.x ? call_.dense(*found.x, layer != kToA || block_.format.last) : found.x;
  }

  Block& block_;
  Call& call_;
  int64_t needs_;
  Tensors kept_;
  std::array<MaybeTensor, argument(kMean, 0)> gradients_;
  FilterCopies copies_;  // of the weights' gradients into their own dtype and layout
};

Tensors backward(const Tensor& grad, const Tensors& tensors, const Tensors& kept, Sizes pool_size, double eps,
                 int64_t needs) {
  require(!tensors.empty(), "tensors", "begin with x");
  Call call(tensors[0]);
  Block block(call, tensors, pool_size, eps);
  return Backward(block, kept, needs).run(grad);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def("strip_block(Tensor[] tensors, int[] pool_size, float eps) -> Tensor[]");
  library.def(
      "strip_block_backward(Tensor grad, Tensor[] tensors, Tensor[] kept, int[] pool_size, float eps, int needs) "
      "-> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("strip_block", TORCH_BOX(&forward));
  library.impl("strip_block_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
