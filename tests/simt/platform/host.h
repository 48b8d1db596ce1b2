// The CPU twin of csrc/platform/host.h: the operators take CPU tensors, and new memory is poisoned.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>

#include "common/types.h"

#define CROWDOPS_IMPL(library) STABLE_TORCH_LIBRARY_IMPL(crowdops, CPU, library)
#define CROWDOPS_ATEN(function) aoti_torch_cpu_##function

namespace crowdops {

struct DeviceGuard {
  explicit DeviceGuard(int32_t) {}
};

inline int32_t device_type() { return aoti_torch_device_type_cpu(); }

inline Stream current_stream(int32_t) { return nullptr; }

// NaN in all three dtypes, and a large positive index.
inline void after_allocation(const torch::stable::Tensor& tensor) {
  auto* words = static_cast<uint16_t*>(tensor.data_ptr());
  std::fill_n(words, tensor.numel() * tensor.element_size() / 2, uint16_t(0x7fff));
}

}  // namespace crowdops
