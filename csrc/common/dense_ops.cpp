#include "common/dense_ops.h"

#include <torch/csrc/stable/ops.h>

namespace crowdops {
namespace {

constexpr int64_t kOnes[] = {1, 1}, kZeros[] = {0, 0};

// The stable ABI reports only that a call failed. The arguments are checked by then, which leaves memory.
void check_library(AOTITorchError status) {
  if (status == AOTI_TORCH_SUCCESS) return;
  throw std::runtime_error(
      "crowdops: a cuBLAS or cuDNN call failed, most likely for CUDA out of memory. With CROWDOPS_REFERENCE=1, "
      "torch gives its own message");
}

Tensor tensor_of(const Matrices& m) {
  return view(m.memory, {m.batch, m.rows, m.columns}, {m.batch_stride, m.row_stride, m.column_stride}, m.offset);
}

void baddbmm(const Tensor& out, const Tensor& start, const Matrices& a, const Matrices& b) {
  check_library(CROWDOPS_ATEN(baddbmm_out)(out.get(), start.get(), tensor_of(a).get(), tensor_of(b).get(), 1.0, 1.0));
}

MaybeTensor adopt(AtenTensorHandle handle, bool wanted) {
  const Tensor tensor(handle);
  return wanted ? MaybeTensor(tensor) : std::nullopt;
}

}  // namespace

void multiply(const Matrices& out, const Matrices& a, const Matrices& b) {
  if (dtype_of(out.memory) == dtype_of(a.memory)) {
    check_library(CROWDOPS_ATEN(bmm_out)(tensor_of(out).get(), tensor_of(a).get(), tensor_of(b).get()));
    return;
  }
  using torch::stable::detail::from;
  StableIValue stack[] = {from(tensor_of(a)), from(tensor_of(b)), from(out.memory.scalar_type()), from(tensor_of(out))};
  check_library(torch_call_dispatcher("aten::bmm", "dtype_out", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the returned reference
}

void multiply_add(const Matrices& out, const Matrices& a, const Matrices& b) {
  const Tensor result = tensor_of(out);
  baddbmm(result, result, a, b);
}

void multiply_add(const Matrices& out, const Matrices& start, const Matrices& a, const Matrices& b) {
  baddbmm(tensor_of(out), tensor_of(start), a, b);
}

Tensor convolve(const Tensor& x, const Tensor& weight) {
  const int64_t padding[] = {weight.size(2) / 2, weight.size(3) / 2};
  AtenTensorHandle y = nullptr;
  check_library(
      CROWDOPS_ATEN(convolution)(x.get(), weight.get(), nullptr, kOnes, 2, padding, 2, kOnes, 2, 0, kZeros, 2, 1, &y));
  // An exported graph may run under an autocast that it was not traced in.
  const Tensor result(y);
  return result.scalar_type() == x.scalar_type() ? result : torch::stable::to(result, x.scalar_type());
}

ConvolutionGradients convolve_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, bool need_x,
                                       bool need_weight) {
  if (!need_x && !need_weight) return {};
  const int64_t padding[] = {weight.size(2) / 2, weight.size(3) / 2};
  const int32_t wanted[] = {need_x, need_weight, false};
  AtenTensorHandle results[3] = {};
  check_library(CROWDOPS_ATEN(convolution_backward)(grad.get(), x.get(), weight.get(), nullptr, 0, kOnes, 2, padding, 2,
                                                    kOnes, 2, 0, kZeros, 2, 1, wanted, 3, &results[0], &results[1],
                                                    &results[2]));
  adopt(results[2], false);
  return {adopt(results[0], need_x), adopt(results[1], need_weight)};
}

}  // namespace crowdops
