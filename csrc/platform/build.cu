// Reports what nvcc built, and asks the driver whether any of it fits the current device.
#include "platform/build.h"
#include "platform/device.cuh"

namespace crowdops {
namespace {

__global__ void probe() {}

}  // namespace

std::vector<int> architectures() {
  std::vector<int> list;
  for (int architecture : {__CUDA_ARCH_LIST__}) list.push_back(architecture / 10);
  return list;
}

std::string cuda_version() { return std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__); }

std::string why_unusable() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  cudaGetLastError();  // or the next launch would report it
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace crowdops
