// What ties the bindings to the CUDA backend of LibTorch. tests/simt/platform/host.h is the CPU twin.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "common/types.h"

#define CROWDOPS_IMPL(library) STABLE_TORCH_LIBRARY_IMPL(crowdops, CUDA, library)
#define CROWDOPS_ATEN(function) aoti_torch_cuda_##function

namespace crowdops {

using torch::stable::accelerator::DeviceGuard;

inline int32_t device_type() { return aoti_torch_device_type_cuda(); }

inline Stream current_stream(int32_t device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<Stream>(stream);
}

inline void after_allocation(const torch::stable::Tensor&) {}

}  // namespace crowdops
