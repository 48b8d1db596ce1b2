// Facts about this build, for `crowdops info`.
#pragma once

#include <string>
#include <vector>

namespace crowdops {

// Compute capabilities, as 75 for 7.5.
std::vector<int> architectures();

// The version of the CUDA toolkit that compiled the kernels.
std::string cuda_version();

// Why the kernels cannot run on the current device; empty if they can.
std::string why_unusable();

}  // namespace crowdops
