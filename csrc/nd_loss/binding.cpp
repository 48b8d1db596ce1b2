#include "common/sums.h"
#include "common/tensor.h"
#include "nd_loss/nd_loss.h"

namespace crowdops {
namespace {

enum Reduction { kSum, kMean, kNone };

struct Problem {
  Shape shape;
  Format format;
  NdLoss params = {};
  float scale;

  Problem(Call& call, const Tensor& offset, int64_t form, int64_t reduction)
      : shape(shape_of(offset, "offset")), format(format_of(offset)) {
    require(shape.channels == kNdOffsets, "offset", "have 18 channels");
    require(form >= 0 && form <= int(NdForm::Collinear), "form", "be 0, 1 or 2");
    require(reduction >= kSum && reduction <= kNone, "reduction", "be 0, 1 or 2");
    params.offset = call.hold(call.dense(offset)).data_ptr();
    params.images = shape.images, params.pixels = shape.pixels(), params.form = NdForm(form);
    const int pixels = shape.images * shape.pixels();
    scale = reduction == kMean ? 1.0 / pixels : 1.0;
    // Below this there are too few threads to fill a GPU with one pixel each.
    constexpr int kWorthVectors = 1 << 16;
    format.wide = pixels >= kWorthVectors &&
                  aligned(params.offset, format.dtype, kPixelVector, {format.last ? pixels : shape.pixels()});
  }
};

Tensors forward(const Tensor& offset, int64_t form, int64_t reduction) {
  Call call(offset);
  auto [shape, format, p, scale] = Problem(call, offset, form, reduction);
  const int64_t blocks = nd_loss_blocks(p, format);
  const Tensor loss = reduction == kNone ? call.empty({shape.images, shape.height, shape.width}) : call.empty(Sizes());
  if (reduction == kNone) {
    p.map = floats(loss);
  } else {
    p.partial = call.scratch<float>(blocks);
  }
  nd_loss(p, format, call.stream());
  if (p.partial) sum_parts({p.partial, 1, blocks, any(loss), scale}, call.stream());
  return {loss};
}

Tensors backward(const Tensor& grad, const Tensor& offset, const Tensors&, int64_t form, int64_t reduction,
                 int64_t needs) {
  Call call(offset);
  auto [shape, format, p, scale] = Problem(call, offset, form, reduction);
  const MaybeTensor grad_offset = call.gradient(offset, needs, 0);
  if (!grad_offset) return {};
  p.grad_per_pixel = reduction == kNone;
  p.grad = call.upstream(grad, p.grad_per_pixel ? shape.images * shape.pixels() : 1);
  p.grad_scale = scale, p.grad_offset = grad_offset->data_ptr();
  nd_loss(p, format, call.stream());
  return {*grad_offset};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def("nd_loss(Tensor offset, int form, int reduction) -> Tensor[]");
  library.def(
      "nd_loss_backward(Tensor grad, Tensor offset, Tensor[] kept, int form, int reduction, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("nd_loss", TORCH_BOX(&forward));
  library.impl("nd_loss_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
