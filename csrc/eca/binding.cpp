#include "common/tensor.h"
#include "eca/eca.h"

namespace crowdops {
namespace {

// Fills in what both directions share, once the maps are set.
void prepare(Eca& p, Call& call, Shape shape, Format& format, const Tensor& weight, const MaybeTensor& bias) {
  require(weight.numel() % 2 == 1 && weight.numel() <= kMostChannels, "weight", "hold an odd number of values");
  p.taps = weight.numel();
  p.weight = call.parameter(weight, "weight", p.taps);
  p.bias = call.parameter(bias, "bias", 1);
  p.tiling = format.fit(shape, {p.in, p.out, p.x}).tile(shape);
  p.partial = call.scratch<float>(int64_t(shape.channels) * p.tiling.parts());
  p.gates = p.means + int64_t(shape.images) * shape.channels;
}

Tensors forward(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  Call call(x);
  const Shape shape = shape_of(x, "x");
  Format format = format_of(x);
  const Tensor in = call.dense(x), y = call.empty(shape, format.dtype, format.last);
  const Tensor kept = call.empty({2, shape.images, shape.channels});
  Eca p = {};
  p.in = map_of(in, format.last), p.out = map_of(y, format.last), p.means = floats(kept);
  prepare(p, call, shape, format, weight, bias);
  eca_forward(p, format, call.stream());
  return {y, kept};
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                 const Tensors& kept, int64_t needs) {
  Call call(x);
  const Shape shape = shape_of(x, "x");
  Format format = format_of(x);
  call.expect_maps(grad, "grad", shape, format.dtype);
  const MaybeTensor grad_x = call.gradient(x, needs, 0), grad_weight = call.gradient(weight, needs, 1),
                    grad_bias = call.gradient(bias, needs, 2);
  const Tensor in = call.dense(grad, format.last), input = call.dense(x);
  const int64_t count = int64_t(shape.images) * shape.channels;
  Eca p = {};
  p.in = map_of(in, format.last), p.out = map_of(grad_x, format.last), p.x = map_of(input, format.last);
  p.means = call.kept(kept, 0, {2, shape.images, shape.channels});
  p.grad_logits = call.scratch<float>(2 * count), p.grad_means = p.grad_logits + count;
  p.grad_weight = any(grad_weight), p.grad_bias = any(grad_bias);
  prepare(p, call, shape, format, weight, bias);
  const Tensors gradients = present({grad_x, grad_weight, grad_bias});
  if (!gradients.empty()) eca_backward(p, format, call.stream());
  return gradients;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def("eca(Tensor x, Tensor weight, Tensor? bias) -> Tensor[]");
  library.def("eca_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, Tensor[] kept, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("eca", TORCH_BOX(&forward));
  library.impl("eca_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
