#include "common/sums.h"
#include "deform_conv2d/algorithms.h"
#include "nd_conv2d/nd_conv2d.h"

namespace crowdops {
namespace {

Rider checked_rider(const Convolution& c, const Tensor& offset_weight, int64_t form) {
  require(form >= int(NdForm::None) && form <= int(NdForm::Collinear), "form", "be between -1 and 2");
  c.call.expect_maps(c.weight, "weight", Shape{c.out.channels, c.in.channels, 3, 3});
  c.call.expect_maps(offset_weight, "offset_weight", Shape{kNdOffsets, c.in.channels, 3, 3});
  return {kNdColumns, c.call.dense(offset_weight)};
}

NdOffsetsPass pass_of(const Convolution& c, int64_t form, float* offsets, Rows columns, Range batch) {
  float* own = offsets + 2 * c.first_sample(batch);
  return {c.geometry, c.format.dtype, batch.count, NdForm(form), columns, own};
}

Tensors forward(const Tensor& input, const Tensor& offset_weight, const Tensor& offset_bias, const Tensor& weight,
                const MaybeTensor& bias, Sizes stride, Sizes padding, Sizes dilation, int64_t form, int64_t workspace,
                bool keep) {
  Call call(input);
  Convolution c(call, input, weight, bias, stride, padding, dilation, workspace);
  Rider rider = checked_rider(c, offset_weight, form);
  const Any logit_bias = call.parameter(offset_bias, "offset_bias", kNdOffsets);
  c.make_tables(false);
  const Tensor y = call.empty(c.out, c.format.dtype, true), loss = call.empty(Sizes());
  const Tensor offsets = call.empty({c.out.images, c.out.height, c.out.width, kNdOffsets});
  const int64_t blocks = NdForm(form) == NdForm::None ? 0 : ceil_div(c.out.pixels(), kNdBlockPixels);
  float* partial = call.scratch<float>(c.out.images * blocks);
  rider.run = [&](Rows columns, Range batch) {
    NdOffsetsPass pass = pass_of(c, form, floats(offsets), columns, batch);
    pass.bias = logit_bias, pass.samples = c.tables.samples + c.first_sample(batch);
    pass.partial = partial + batch.first * blocks;
    predict_offsets(pass, call.stream());
  };
  const MaybeTensor z = project_first(c, y, keep, &rider);
  sum_parts({partial, 1, c.out.images * blocks, any(loss)}, call.stream());
  return present({c.as_input(y), loss, offsets, z});
}

Tensors backward(const MaybeTensor& grad, const MaybeTensor& grad_loss, const Tensor& input,
                 const Tensor& offset_weight, const Tensor& offset_bias, const Tensor& weight, const MaybeTensor& bias,
                 const Tensors& kept, Sizes stride, Sizes padding, Sizes dilation, int64_t form, int64_t workspace,
                 bool, int64_t needs) {
  Call call(input);
  Convolution c(call, input, weight, bias, stride, padding, dilation, workspace);
  Rider rider = checked_rider(c, offset_weight, form);
  call.parameter(offset_bias, "offset_bias", kNdOffsets);
  float* offsets = call.kept(kept, 0, {c.out.images, c.out.height, c.out.width, kNdOffsets});
  rider.grad_weight = call.gradient(offset_weight, needs, 1);
  const MaybeTensor grad_offset_bias = call.gradient(offset_bias, needs, 2), grad_bias = call.gradient(bias, needs, 4);
  Gradients g = begin_backward(c, grad ? *grad : call.zeros(c.out, c.format.dtype, true), needs & 1,
                               call.gradient(weight, needs, 3), grad_bias);

  const int64_t samples = c.first_sample({c.out.images, 0}), image = int64_t(c.out.pixels()) * kNdOffsets;
  float* grad_logits = nullptr;
  if (g.x || rider.grad_weight || grad_offset_bias) {
    g.slopes = call.scratch<Slope>(samples), grad_logits = call.scratch<float>(2 * samples);
  }
  const float* loss_factor = grad_loss ? call.upstream(*grad_loss, 1) : nullptr;
  rider.run = [&](Rows columns, Range batch) {
    NdOffsetsPass pass = pass_of(c, form, offsets, columns, batch);
    pass.slopes = g.slopes + c.first_sample(batch), pass.grad_loss = loss_factor;
    pass.grad_logits = grad_logits + batch.first * image;
    predict_offsets_backward(pass, call.stream());
  };
  if (g.slopes || g.weight) {
    c.make_tables(g.x || g.weight);
    locate({c.geometry, c.in.images, {{offsets}, image, 1, kNdOffsets}, {}, c.tables}, call.stream());
    project_first_backward(c, g, kept.size() > 1 ? MaybeTensor(kept[1]) : std::nullopt, &rider);
  }
  if (grad_offset_bias) {
    call.sum_channels({grad_logits, image, 1, kNdOffsets}, {c.out.images, kNdOffsets, c.out.height, c.out.width},
                      {DType::Float32, true}, any(grad_offset_bias));
  }
  return present({c.as_input(g.x), rider.grad_weight, grad_offset_bias, g.weight, grad_bias});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def(
      "nd_conv2d(Tensor input, Tensor offset_weight, Tensor offset_bias, Tensor weight, Tensor? bias, int[] stride, "
      "int[] padding, int[] dilation, int form, int workspace, bool keep) -> Tensor[]");
  library.def(
      "nd_conv2d_backward(Tensor? grad, Tensor? grad_loss, Tensor input, Tensor offset_weight, Tensor offset_bias, "
      "Tensor weight, Tensor? bias, Tensor[] kept, int[] stride, int[] padding, int[] dilation, int form, "
      "int workspace, bool keep, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("nd_conv2d", TORCH_BOX(&forward));
  library.impl("nd_conv2d_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
