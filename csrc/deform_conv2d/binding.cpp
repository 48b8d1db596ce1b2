#include "deform_conv2d/algorithms.h"

namespace crowdops {
namespace {

enum class Algorithm { ProjectFirst, SampleFirst, Depthwise };

Algorithm choose(const Convolution& c) {
  if (c.groups == c.in.channels && c.groups == c.out.channels) return Algorithm::Depthwise;
  const bool narrows = int64_t(c.in.pixels()) * c.out.channels < int64_t(c.out.pixels()) * c.in.channels;
  return narrows && c.groups == 1 && c.geometry.offset_groups == 1 ? Algorithm::ProjectFirst : Algorithm::SampleFirst;
}

Planes planes_of(Call& call, const MaybeTensor& maps) {
  if (!maps) return {};
  const bool last = is_channels_last(*maps);
  const Tensor dense = call.hold(call.dense(*maps, last));
  const Map map = map_of(dense, last);
  return {any(dense), map.image, map.channel, map.pixel};
}

void locate_samples(Convolution& c, const Tensor& offset, const MaybeTensor& mask, bool pulling) {
  const int samples = shape_of(offset, "offset").channels / 2, groups = samples / c.geometry.taps;
  require(groups > 0 && c.in.channels % groups == 0, "offset", "have offset groups that divide the input's channels");
  c.geometry = Geometry(c.geometry.y, c.geometry.x, groups);
  c.call.expect_maps(offset, "offset", Shape{c.out.images, 2 * c.geometry.samples, c.out.height, c.out.width});
  if (mask) c.call.expect_maps(*mask, "mask", Shape{c.out.images, samples, c.out.height, c.out.width});
  c.make_tables(pulling);
  locate({c.geometry, c.in.images, planes_of(c.call, offset), planes_of(c.call, mask), c.tables}, c.call.stream());
}

Tensors forward(const Tensor& input, const Tensor& offset, const Tensor& weight, const MaybeTensor& bias,
                const MaybeTensor& mask, Sizes stride, Sizes padding, Sizes dilation, int64_t workspace, bool keep) {
  Call call(input);
  Convolution c(call, input, weight, bias, stride, padding, dilation, workspace);
  locate_samples(c, offset, mask, false);
  const Tensor y = call.empty(c.out, c.format.dtype, true);
  MaybeTensor kept;
  switch (choose(c)) {
    case Algorithm::ProjectFirst: kept = project_first(c, y, keep); break;
    case Algorithm::SampleFirst: sample_first(c, y); break;
    case Algorithm::Depthwise: depthwise(c, y); break;
  }
  return present({c.as_input(y), kept});
}

Tensors backward(const Tensor& grad, const Tensor& input, const Tensor& offset, const Tensor& weight,
                 const MaybeTensor& bias, const MaybeTensor& mask, const Tensors& kept, Sizes stride, Sizes padding,
                 Sizes dilation, int64_t workspace, bool, int64_t needs) {
  Call call(input);
  Convolution c(call, input, weight, bias, stride, padding, dilation, workspace);
  const MaybeTensor grad_offset = call.gradient(offset, needs, 1), grad_bias = call.gradient(bias, needs, 3),
                    grad_mask = call.gradient(mask, needs, 4);
  Gradients g = begin_backward(c, grad, needs & 1, call.gradient(weight, needs, 2), grad_bias);
  if (g.x || g.weight || grad_offset || grad_mask) {
    locate_samples(c, offset, mask, g.x || (g.weight && choose(c) == Algorithm::ProjectFirst));
    g.offset = planes_of(call, grad_offset), g.mask = planes_of(call, grad_mask);
    switch (choose(c)) {
      case Algorithm::ProjectFirst: project_first_backward(c, g, kept.empty() ? MaybeTensor() : kept[0]); break;
      case Algorithm::SampleFirst: sample_first_backward(c, g); break;
      case Algorithm::Depthwise: depthwise_backward(c, g); break;
    }
  }
  return present({c.as_input(g.x), grad_offset, g.weight, grad_bias, grad_mask});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def(
      "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, int[] stride, "
      "int[] padding, int[] dilation, int workspace, bool keep) -> Tensor[]");
  library.def(
      "deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, "
      "Tensor[] kept, int[] stride, int[] padding, int[] dilation, int workspace, bool keep, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("deform_conv2d", TORCH_BOX(&forward));
  library.impl("deform_conv2d_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
