// The bindings' view of tensors, through LibTorch's stable ABI alone.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/copy.h"
#include "common/tiling.h"
#include "platform/host.h"

namespace crowdops {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using MaybeTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Pixels in a batch, and channels: with these limits only offsets into memory need 64 bits.
constexpr int64_t kMostPixels = int64_t(1) << 30, kMostChannels = 1 << 24;

// The functions in crowdops/ops check first and explain more; these checks protect direct callers of torch.ops.
inline void require(bool condition, const char* name, const char* expectation) {
  if (!condition) throw std::invalid_argument(std::string("crowdops: ") + name + " must " + expectation);
}

DType dtype_of(const Tensor& tensor);

// Whether results made from `tensor` are channels_last. `layout` in crowdops/reference/_tensors.py is the same rule.
inline bool is_channels_last(const Tensor& tensor) {
  return tensor.dim() == 4 && tensor.size(1) > 1 && tensor.stride(1) == 1;
}

Shape shape_of(const Tensor& maps, const char* name);

inline Format format_of(const Tensor& maps) { return {dtype_of(maps), is_channels_last(maps)}; }

// These take dense tensors; an absent one gives a null pointer.
inline Any any(const Tensor& tensor) { return {tensor.data_ptr(), dtype_of(tensor)}; }
inline Any any(const MaybeTensor& tensor) { return tensor ? any(*tensor) : Any{}; }
inline float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }
Map map_of(const Tensor& maps, bool last, int first_channel = 0);
inline Map map_of(const MaybeTensor& maps, bool last) { return maps ? map_of(*maps, last) : Map{}; }
Filters filters_of(const Tensor& weight, int64_t first_output = 0, int64_t first_input = 0);

// Other sizes and strides on the same memory, from `offset` elements in.
Tensor view(const Tensor& tensor, Sizes sizes, Sizes strides, int64_t offset = 0);

// The gradients that were asked for, in order.
Tensors present(std::initializer_list<MaybeTensor> gradients);

// One call of an operator: its device, its stream, and scratch memory that lasts until it returns.
class Call {
 public:
  explicit Call(const Tensor& input);

  // Each checks that the tensor is on this device and has a dtype of the kernels.
  void expect(const Tensor& tensor, const char* name) const;
  void expect(const Tensor& tensor, const char* name, Sizes sizes, std::optional<DType> dtype = {}) const;
  void expect_maps(const Tensor& tensor, const char* name, Shape shape, std::optional<DType> dtype = {}) const;
  bool holds(const Tensor& tensor) const;

  Tensor empty(Sizes sizes, DType dtype = DType::Float32, bool last = false) const;
  Tensor empty(Shape shape, DType dtype, bool last) const;
  Tensor zeros(Shape shape, DType dtype, bool last) const;

  // Room for the gradient of `tensor`, if bit `index` of `needs` asks for it.
  MaybeTensor gradient(const MaybeTensor& tensor, int64_t needs, int index) const;

  // A dense copy in that layout.
  Tensor copy(const Tensor& tensor, bool last) const;

  // `tensor` itself if it is dense in that layout, or else a copy.
  Tensor dense(const Tensor& tensor, bool last) const;
  Tensor dense(const Tensor& tensor) const { return dense(tensor, is_channels_last(tensor)); }

  // A checked parameter of `count` values, as a dense array.
  Any parameter(const MaybeTensor& tensor, const char* name, int64_t count);

  // The checked gradient of an fp32 result of `count` values, as a dense array.
  const float* upstream(const Tensor& grad, int64_t count);

  // What the forward left for the backward: fp32 of exactly these sizes.
  float* kept(const Tensors& kept, size_t index, Sizes sizes);

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(hold(empty({ceil_div(count * int64_t(sizeof(T)), 4)})).data_ptr());
  }

  Tensor hold(const Tensor& tensor) { return held_.emplace_back(tensor); }

  // out[c] = the sum of channel c of `maps` over all images and pixels: a bias's gradient.
  void sum_channels(Map maps, Shape shape, Format format, Any out);

  Stream stream() const { return stream_; }

 private:
  Tensor allocate(Sizes sizes, const int64_t* strides, DType dtype) const;

  int32_t device_;
  DeviceGuard guard_;
  Stream stream_;
  Tensors held_;
};

}  // namespace crowdops
