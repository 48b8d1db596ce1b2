// What the three algorithms share.
#include "deform_conv2d/algorithms.h"

namespace crowdops {
namespace {

constexpr int64_t kLongest = 1 << 24;  // of a stride, padding or dilation

Axis axis_of(int64_t size, int64_t kernel, int64_t stride, int64_t padding, int64_t dilation) {
  require(stride >= 1 && stride <= kLongest, "stride", "be between 1 and 2^24");
  require(padding >= 0 && padding <= kLongest, "padding", "be between 0 and 2^24");
  require(dilation >= 1 && dilation <= kLongest, "dilation", "be between 1 and 2^24");
  const int64_t room = size + 2 * padding - dilation * (kernel - 1) - 1;
  require(room >= 0, "weight", "fit into the padded input");
  return {int(size), int(room / stride + 1), int(kernel), int(stride), int(padding), int(dilation)};
}

Planes from_image(Planes planes, int image) {
  if (planes.array.data) planes.array = planes.array + image * planes.image;
  return planes;
}

}  // namespace

Convolution::Convolution(Call& call, const Tensor& input, const Tensor& filters, const MaybeTensor& bias_values,
                         Sizes stride, Sizes padding, Sizes dilation, int64_t workspace)
    : call(call), in(shape_of(input, "input")), format(format_of(input)), workspace(workspace) {
  const Shape w = shape_of(filters, "weight");
  call.expect(filters, "weight");
  require(stride.size() == 2 && padding.size() == 2 && dilation.size() == 2, "stride, padding, dilation", "be pairs");
  require(workspace >= 0, "workspace", "not be negative");
  require(in.channels % w.channels == 0 && w.images % (in.channels / w.channels) == 0, "weight",
          "split the input's and the output's channels into equally many groups");
  require(w.pixels() <= 65535 && int64_t(w.pixels()) * std::max(in.channels, w.images) <= kLongest * 4, "weight",
          "have at most 65535 taps, and at most 2^26 taps × channels");
  require(int64_t(in.height + 1) * (in.width + 1) < kMostCells, "input", "have fewer than 2^28 pixels an image");
  const Axis down = axis_of(in.height, w.height, stride[0], padding[0], dilation[0]);
  const Axis across = axis_of(in.width, w.width, stride[1], padding[1], dilation[1]);
  out = {in.images, w.images, down.out_size, across.out_size};
  require(int64_t(out.height) * out.width <= kMostPixels / out.images, "the output", "have at most 2^30 pixels");
  geometry = Geometry(down, across);
  groups = in.channels / w.channels;
  bias = call.parameter(bias_values, "bias", out.channels);
  x = call.dense(input, true), weight = call.dense(filters);
}

void Convolution::make_tables(bool pulling) {
  const int64_t samples = first_sample({in.images, 0});
  tables.samples = call.scratch<Sample>(samples);
  if (!pulling) return;
  tables.links = call.scratch<Link>(samples);
  tables.heads = call.scratch<int>(int64_t(in.images) * geometry.cells * geometry.samples);
}

Pass Convolution::pass(Range batch, Range piece, int channels) const {
  Pass p = {geometry, format.dtype, batch.count, piece.first, piece.count, piece.count};
  p.offset_group_channels = channels / geometry.offset_groups;
  p.tables.samples = tables.samples + first_sample(batch);
  if (tables.links) {
    p.tables.links = tables.links + first_sample(batch);
    p.tables.heads = tables.heads + int64_t(batch.first) * geometry.cells * geometry.samples;
  }
  return p;
}

Rows Convolution::rows(const Tensor& maps, Range batch, Range piece, int width) {
  const Map map = map_of(maps, true);
  return {(any(maps) + (batch.first * map.image + piece.first)).data, map.pixel, 0, width};
}

Gradients begin_backward(const Convolution& c, const Tensor& grad, bool need_x, const MaybeTensor& grad_weight,
                         const MaybeTensor& grad_bias) {
  c.call.expect_maps(grad, "grad", c.out, c.format.dtype);
  Gradients gradients = {c.call.dense(grad, true), std::nullopt, grad_weight};
  if (need_x) gradients.x = c.call.empty(c.in, c.format.dtype, true);
  if (grad_bias) c.call.sum_channels(map_of(gradients.grad, true), c.out, {c.format.dtype, true}, any(grad_bias));
  return gradients;
}

SlopeSums::SlopeSums(const Convolution& convolution, const Gradients& gradients, size_t pieces)
    : convolution_(convolution), gradients_(gradients), pieces_(pieces), sums_(gradients.slopes) {
  if (!sums_ && pieces > 1 && gradients.need_slopes()) {
    sums_ = convolution.call.scratch<Slope>(convolution.first_sample({convolution.in.images, 0}));
  }
}

void SlopeSums::add(const Pass& pass, Range batch, size_t piece) const {
  if (!gradients_.need_slopes()) return;
  Slope* sums = sums_ ? sums_ + convolution_.first_sample(batch) : nullptr;
  const bool finished = piece + 1 == pieces_ && !gradients_.slopes;
  slopes({pass, piece > 0 ? sums : nullptr, finished ? nullptr : sums, from_image(gradients_.offset, batch.first),
          from_image(gradients_.mask, batch.first)},
         convolution_.call.stream());
}

}  // namespace crowdops
