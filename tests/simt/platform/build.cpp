// The twin of csrc/platform/build.cu, and of the one ATen operator that exists only for CUDA.
#include "platform/build.h"

#include <torch/csrc/stable/ops.h>

#include "platform/host.h"

namespace crowdops {

std::vector<int> architectures() { return {}; }
std::string cuda_version() { return "none (CPU executor)"; }
std::string why_unusable() { return ""; }

namespace {

using torch::stable::Tensor;

Tensor bmm_dtype_out(const Tensor& a, const Tensor& b, torch::headeronly::ScalarType dtype, const Tensor& out) {
  const Tensor wide_a = torch::stable::to(a, dtype), wide_b = torch::stable::to(b, dtype);
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_bmm_out(out.get(), wide_a.get(), wide_b.get()));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aten, CPU, library) { library.impl("bmm.dtype_out", TORCH_BOX(&bmm_dtype_out)); }

}  // namespace crowdops
