#include "strip_block/block.h"

namespace crowdops {
namespace {

constexpr int kKernels[kLayers][2] = {{1, 1}, {1, 1}, {3, 3}, {3, 3}, {3, 3}, {1, 3}, {3, 1}, {3, 3}, {3, 3}, {1, 1}};

const Tensor& checked_input(const Tensors& tensors) {
  const int count = tensors.size();
  require(count == argument(kMean, 0) || count == argument(kVariance, kLayers), "tensors", "be 31 or 51");
  return tensors[0];
}

Format fitted(Format format, Shape shape, std::initializer_list<Map> maps) { return format.fit(shape, maps); }

}  // namespace

Block::Block(Call& call, const Tensors& tensors, Sizes pool_size, double eps)
    : call(call),
      tensors(tensors),
      outer(shape_of(checked_input(tensors), "x")),
      inner(outer),
      format(format_of(tensors[0])),
      frozen(int(tensors.size()) > argument(kMean, 0)),
      eps(eps),
      x(call.dense(tensors[0])) {
  inner.channels = shape_of(tensors[argument(kWeight, kToA)], "weight").images;
  require(pool_size.size() == 2, "pool_size", "be a pair");
  for (int i = 0; i < 2; ++i) {
    require(pool_size[i] >= 1 && pool_size[i] <= 1024 && pool_size[i] * pool_size[i] * outer.images <= kMostPixels,
            "pool_size", "be between 1 and 1024, and give at most 2^30 bins a batch");
    pooled[i] = {inner.images, inner.channels, int(pool_size[i]), int(pool_size[i])};
  }
  pooled[2] = pooled[3] = inner;
  pooled[2].height = pooled[3].width = 1;

  FilterCopies copies;
  for (int layer = 0; layer < kLayers; ++layer) {
    const bool entry = layer <= kToB, merge = layer == kMerge;
    Shape s = {merge ? outer.channels : inner.channels, entry ? outer.channels : inner.channels * (merge ? 2 : 1),
               kKernels[layer][0], kKernels[layer][1]};
    const Tensor& weight = tensors[argument(kWeight, layer)];
    call.expect_maps(weight, "a convolution's weight", s);
    if (entry) s.images *= 2;
    weights[layer] = layer == kToB ? *weights[kToA] : call.empty(s, format.dtype, format.last || !(entry || merge));
    copies.add(copy(layer, filters_of(call.hold(call.dense(weight))), filters(layer, *weights[layer])));
  }
  copy_filters(copies, call.stream());
}

FilterCopy Block::copy(int layer, Filters from, Filters to) const {
  const Sizes s = tensors[argument(kWeight, layer)].sizes();
  return {int(s[0]), int(s[1]), int(s[2] * s[3]), from, to};
}

NormJob Block::norm(int layer, Map raw, bool relu) const {
  NormJob job = {layer == kMerge ? outer : layer >= kFine && layer <= kDown ? pooled[layer - kFine] : inner};
  const auto parameter = [&](Role role) {
    return call.parameter(tensors[argument(role, layer)], "a norm's parameter", job.shape.channels);
  };
  job.norm = {parameter(kScale), parameter(kShift), {}, {}, eps};
  if (frozen) {
    job.norm.mean = parameter(kMean), job.norm.variance = parameter(kVariance);
  } else {
    use_batch_statistics(job, statistics, statistics_pitch(), layer * inner.channels);
  }
  job.x = raw, job.relu = relu;
  return job;
}

void Block::shrink(Filter filter, Map a, Map b, const Tensor* bins, Map gate_a, Map gate_b) const {
  ShrinkJobs jobs;
  for (int i = 0; i < 4; ++i) {
    jobs.add({inner.images,
              inner.channels,
              {inner.height, pooled[i].height},
              {inner.width, pooled[i].width},
              i < 2 ? a : b,
              inner_map(bins[i]),
              i < 2 ? gate_a : gate_b});
  }
  crowdops::shrink(jobs, filter, format.dtype, fitted(inside(), inner, {a, b, gate_a, gate_b}).wide, call.stream());
}

void Block::expand(Filter filter, const NormJob& full, const NormJob* small, Map a, Map b) const {
  const auto term = [&](const NormJob& job) {
    return Term{job.x, {inner.height, job.shape.height}, {inner.width, job.shape.width}, job.norm};
  };
  const Format access = fitted(inside(), inner, {full.x, small[0].x, small[1].x, small[2].x, small[3].x, a, b});
  ExpandJobs jobs;
  jobs.add({access.tile(inner, 1), term(full), {term(small[0]), term(small[1])}, a});
  jobs.add({access.tile(inner, 1), term({inner}), {term(small[2]), term(small[3])}, b});
  crowdops::expand(jobs, filter, access, call.stream());
}

}  // namespace crowdops
