// The Python module. Importing it registers the operators; it exposes only what is no tensor operator.

// torch 2.11 makes every header that it ships refuse this macro, pybind11's too. This file uses nothing of torch.
#undef TORCH_TARGET_VERSION

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "platform/build.h"

PYBIND11_MODULE(_C, module) {
  module.def("architectures", &crowdops::architectures, "Compute capabilities built, as 75 for 7.5.");
  module.def("cuda_version", &crowdops::cuda_version, "The CUDA toolkit that compiled the kernels.");
  module.def("why_unusable", &crowdops::why_unusable, "Why the current device cannot run them; empty if it can.");
}
