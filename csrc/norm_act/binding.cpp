#include "norm_act/norms.h"

namespace crowdops {
namespace {

NormJob job_of(Call& call, const Tensor& x, const MaybeTensor& weight, const Tensor& bias, const MaybeTensor& mean,
               const MaybeTensor& variance, double eps) {
  require(mean.has_value() == variance.has_value(), "mean and var", "both be given, or neither");
  NormJob job = {shape_of(x, "x")};
  const int channels = job.shape.channels;
  job.norm = {call.parameter(weight, "weight", channels), call.parameter(bias, "bias", channels),
              call.parameter(mean, "mean", channels), call.parameter(variance, "var", channels), float(eps)};
  job.relu = true;
  job.x = map_of(call.hold(call.dense(x)), is_channels_last(x));
  return job;
}

Tensors forward(const Tensor& x, const MaybeTensor& weight, const Tensor& bias, const MaybeTensor& mean,
                const MaybeTensor& variance, double eps, bool pool) {
  Call call(x);
  NormJob job = job_of(call, x, weight, bias, mean, variance, eps);
  const Format format = format_of(x);
  const int measured = weight && !mean ? job.shape.channels : 0;
  const Tensor y = call.empty(pool ? pooled(job.shape) : job.shape, format.dtype, format.last);
  const Tensor statistics = call.empty({3, measured});
  if (measured) use_batch_statistics(job, floats(statistics), measured);
  job.y = map_of(y, format.last);
  Norms(call, format, {job}, pool).measure().apply();
  return {y, statistics};
}

Tensors backward(const Tensor& grad, const Tensor& x, const MaybeTensor& weight, const Tensor& bias,
                 const MaybeTensor& mean, const MaybeTensor& variance, const Tensors& kept, double eps, bool pool,
                 int64_t needs) {
  require(needs < 8, "mean and var", "not need gradients");
  Call call(x);
  NormJob job = job_of(call, x, weight, bias, mean, variance, eps);
  const Format format = format_of(x);
  call.expect_maps(grad, "grad", pool ? pooled(job.shape) : job.shape, format.dtype);
  if (weight && !mean) use_batch_statistics(job, call.kept(kept, 0, {3, job.shape.channels}), job.shape.channels);
  const MaybeTensor grad_x = call.gradient(x, needs, 0), grad_weight = call.gradient(weight, needs, 1),
                    grad_bias = call.gradient(bias, needs, 2);
  job.grad = map_of(call.hold(call.dense(grad, format.last)), format.last);
  job.grad_x = map_of(grad_x, format.last), job.grad_weight = any(grad_weight), job.grad_bias = any(grad_bias);
  Norms(call, format, {job}, pool).backward();
  return present({grad_x, grad_weight, grad_bias});
}

void update(const Tensors& means, const Tensors& variances, const Tensors& counters, const Tensor& statistics,
            double momentum) {
  Call call(statistics);
  RunningUpdate p = {};
  require(!means.empty() && means.size() <= std::size(p.norms.job) && variances.size() == means.size() &&
              counters.size() == means.size(),
          "means, vars and counters", "be equally long lists of 1 to 10 tensors");
  for (const Tensor& mean : means) p.statistics_pitch += mean.numel();
  const float* next = call.kept({statistics}, 0, {3, p.statistics_pitch});
  for (size_t i = 0; i < means.size(); ++i) {
    const int channels = means[i].numel();
    call.expect(means[i], "running_mean", {channels});
    call.expect(variances[i], "running_var", {channels});
    require(means[i].is_contiguous() && variances[i].is_contiguous(), "running statistics", "be contiguous");
    require(call.holds(counters[i]) && counters[i].numel() == 1 &&
                counters[i].scalar_type() == torch::headeronly::ScalarType::Long,
            "num_batches_tracked", "be one int64 on the input's device");
    p.norms.add({any(means[i]), any(variances[i]), static_cast<int64_t*>(counters[i].data_ptr()), next, channels});
    next += channels;
  }
  p.momentum = momentum;
  update_running_statistics(p, call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def(
      "norm_act(Tensor x, Tensor? weight, Tensor bias, Tensor? mean, Tensor? var, float eps, bool pool) -> Tensor[]");
  library.def(
      "norm_act_backward(Tensor grad, Tensor x, Tensor? weight, Tensor bias, Tensor? mean, Tensor? var, "
      "Tensor[] kept, float eps, bool pool, int needs) -> Tensor[]");
  library.def(
      "update_running_statistics(Tensor(a!)[] means, Tensor(b!)[] vars, Tensor(c!)[] counters, Tensor statistics, "
      "float momentum) -> ()");
}

CROWDOPS_IMPL(library) {
  library.impl("norm_act", TORCH_BOX(&forward));
  library.impl("norm_act_backward", TORCH_BOX(&backward));
  library.impl("update_running_statistics", TORCH_BOX(&update));
}

}  // namespace crowdops
