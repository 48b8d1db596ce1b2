// Matrix products and dense convolutions, left to cuBLAS and cuDNN. They go through ATen, and so follow torch's
// switches for TF32 and determinism.
#pragma once

#include "common/tensor.h"

namespace crowdops {

// A batch of matrices somewhere in a tensor's memory.
struct Matrices {
  Tensor memory;
  int64_t offset;
  int64_t batch, rows, columns;
  int64_t batch_stride, row_stride, column_stride = 1;

  Matrices t() const { return {memory, offset, batch, columns, rows, batch_stride, column_stride, row_stride}; }
};

// out = a·b, summed in fp32. `out` may be fp32 where `a` and `b` are not.
void multiply(const Matrices& out, const Matrices& a, const Matrices& b);

// out += a·b
void multiply_add(const Matrices& out, const Matrices& a, const Matrices& b);

// out = start + a·b
void multiply_add(const Matrices& out, const Matrices& start, const Matrices& a, const Matrices& b);

// A bias-free convolution with an odd kernel that keeps the size.
Tensor convolve(const Tensor& x, const Tensor& weight);

struct ConvolutionGradients {
  MaybeTensor x, weight;
};
ConvolutionGradients convolve_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, bool need_x,
                                       bool need_weight);

}  // namespace crowdops
