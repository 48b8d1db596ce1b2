// With one input channel to each output channel, the weights are factors that the gathers apply themselves.
#include "common/sums.h"
#include "deform_conv2d/algorithms.h"

namespace crowdops {
namespace {

// Weights as (taps, channels).
Filters by_tap(const Convolution& c, Any array) { return {array, 1, 0, c.in.channels}; }

void copy(const Convolution& c, Filters from, Filters to) {
  FilterCopies copies;
  copies.add({c.in.channels, 1, c.geometry.taps, from, to});
  copy_filters(copies, c.call.stream());
}

const void* arrange(const Convolution& c) {
  const Any scale = any(c.call.hold(c.call.empty({c.geometry.taps, c.in.channels}, c.format.dtype)));
  copy(c, filters_of(c.weight), by_tap(c, scale));
  return scale.data;
}

Pass whole_pass(const Convolution& c, const Tensor& x, const Tensor& y, const void* scale) {
  const Range batch = {0, c.in.images}, channels = {0, c.in.channels};
  Pass p = c.pass(batch, channels, channels.count);
  p.in = Convolution::rows(x, batch, channels, channels.count);
  p.out = Convolution::rows(y, batch, channels, channels.count);
  p.scale = scale;
  return p;
}

}  // namespace

void depthwise(const Convolution& c, const Tensor& y) {
  Pass pass = whole_pass(c, c.x, y, arrange(c));
  pass.bias = c.bias;
  gather(pass, c.call.stream());
}

void depthwise_backward(const Convolution& c, const Gradients& gradients) {
  const void* scale = gradients.x || gradients.need_slopes() ? arrange(c) : nullptr;
  const Pass pass = whole_pass(c, c.x, gradients.grad, scale);
  SlopeSums(c, gradients, 1).add(pass, {0, c.in.images}, 0);
  if (gradients.x) pull(whole_pass(c, *gradients.x, gradients.grad, scale), c.call.stream());
  if (!gradients.weight) return;
  const Tiling tiling = Format{c.format.dtype, true, pass.wide()}.tile(c.out);
  const int64_t weights = int64_t(c.geometry.taps) * c.in.channels;
  float* partial = c.call.scratch<float>(weights * tiling.parts());
  const Any sums = {c.call.scratch<float>(weights)};
  depthwise_sums({pass, tiling, partial}, c.call.stream());
  sum_parts({partial, weights, tiling.parts(), sums}, c.call.stream());
  copy(c, by_tap(c, sums), filters_of(*gradients.weight));
}

}  // namespace crowdops
