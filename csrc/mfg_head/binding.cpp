#include "common/dense_ops.h"
#include "common/tensor.h"
#include "mfg_head/mfg_head.h"

namespace crowdops {
namespace {

MfgHead head_of(Call& call, const Tensor& x, bool last, const Tensor& gate_weight, const Tensor& gate_bias,
                const Tensor& gamma, const Tensor& weight, const Tensor& bias) {
  const Shape shape = shape_of(x, "x");
  return {shape,
          map_of(x, last),
          {call.parameter(gate_weight, "gate_weight", shape.channels), call.parameter(gate_bias, "gate_bias", 1),
           call.parameter(gamma, "gamma", 1), call.parameter(weight, "weight", shape.channels),
           call.parameter(bias, "bias", 1)}};
}

// F, as (N, C, HW), in memory laid out like x.
Matrices features(const MfgHead& p, const Tensor& memory) {
  return {memory, 0, p.shape.images, p.shape.channels, p.shape.pixels(), p.x.image, p.x.channel, p.x.pixel};
}

Matrices square(const MfgHead& p, const Tensor& memory) {
  const int64_t channels = p.shape.channels;
  return {memory, 0, p.shape.images, channels, channels, channels * channels, channels};
}

Tensors forward(const Tensor& input, const Tensor& gate_weight, const Tensor& gate_bias, const Tensor& gamma,
                const Tensor& weight, const Tensor& bias) {
  Call call(input);
  Format format = format_of(input);
  const Tensor x = call.dense(input);
  MfgHead p = head_of(call, x, format.last, gate_weight, gate_bias, gamma, weight, bias);
  const auto [n, channels, height, width] = p.shape;
  const Tensor density = call.empty({n, 1, height, width}), affinity = call.empty({n, channels, channels}),
               filters = call.empty({n, kMfgFilters, channels}), pixels = call.empty({2, n, height, width});
  p.density = floats(density), p.affinity = floats(affinity), p.filters = floats(filters), p.pixels = floats(pixels);
  multiply(square(p, affinity), features(p, x), features(p, x).t());
  mfg_head_forward(p, format.fit(p.shape, {p.x}), call.stream());
  return {density, affinity, filters, pixels};
}

Tensors backward(const Tensor& grad, const Tensor& input, const Tensor& gate_weight, const Tensor& gate_bias,
                 const Tensor& gamma, const Tensor& weight, const Tensor& bias, const Tensors& kept, int64_t needs) {
  Call call(input);
  Format format = format_of(input);
  const Tensor x = call.dense(input);
  MfgHead p = head_of(call, x, format.last, gate_weight, gate_bias, gamma, weight, bias);
  const auto [n, channels, height, width] = p.shape;
  p.affinity = call.kept(kept, 0, {n, channels, channels}), p.filters = call.kept(kept, 1, {n, kMfgFilters, channels});
  p.pixels = call.kept(kept, 2, {2, n, height, width}), p.grad = call.upstream(grad, n * p.shape.pixels());

  const MaybeTensor grad_x = call.gradient(input, needs, 0), grad_gate_weight = call.gradient(gate_weight, needs, 1),
                    grad_gate_bias = call.gradient(gate_bias, needs, 2), grad_gamma = call.gradient(gamma, needs, 3),
                    grad_weight = call.gradient(weight, needs, 4), grad_bias = call.gradient(bias, needs, 5);
  const MaybeTensor grad_gram = grad_x ? MaybeTensor(call.empty({n, channels, channels}, format.dtype)) : std::nullopt;
  p.gradients = {any(grad_gate_weight), any(grad_gate_bias), any(grad_gamma), any(grad_weight), any(grad_bias)};
  p.grad_x = map_of(grad_x, format.last), p.grad_gram = any(grad_gram);
  p.tiling = format.fit(p.shape, {p.x}).tile(p.shape);
  const int64_t rows = int64_t(kMfgSums) * channels + kMfgScalars;
  p.partial = call.scratch<float>(rows * (p.tiling.parts() + n) + int64_t(n) * channels);
  p.sums = p.partial + rows * p.tiling.parts(), p.expected = p.sums + rows * n;
  mfg_head_backward(p, format, call.stream());
  if (grad_x) multiply_add(features(p, *grad_x), square(p, *grad_gram), features(p, x));
  return present({grad_x, grad_gate_weight, grad_gate_bias, grad_gamma, grad_weight, grad_bias});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def(
      "mfg_head(Tensor x, Tensor gate_weight, Tensor gate_bias, Tensor gamma, Tensor weight, Tensor bias) -> Tensor[]");
  library.def(
      "mfg_head_backward(Tensor grad, Tensor x, Tensor gate_weight, Tensor gate_bias, Tensor gamma, Tensor weight, "
      "Tensor bias, Tensor[] kept, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("mfg_head", TORCH_BOX(&forward));
  library.impl("mfg_head_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
