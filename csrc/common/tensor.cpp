#include "common/tensor.h"

#include "common/sums.h"

namespace crowdops {
namespace {

using torch::headeronly::ScalarType;

constexpr size_t kMostDims = 8;

std::string describe(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

struct DenseStrides {
  int64_t of[kMostDims];

  DenseStrides(Sizes sizes, bool last) {
    require(sizes.size() <= kMostDims, "a tensor", "have at most 8 dimensions");
    constexpr size_t kChannelsLast[] = {0, 2, 3, 1};
    int64_t stride = 1;
    for (size_t i = sizes.size(); i-- > 0;) {
      const size_t dim = last ? kChannelsLast[i] : i;
      of[dim] = stride;
      stride *= std::max<int64_t>(sizes[dim], 1);
    }
  }
};

bool is_dense(const Tensor& tensor, bool last) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  const DenseStrides dense(sizes, last);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != dense.of[dim]) return false;
  }
  return true;
}

int32_t code_of(DType dtype) {
  if (dtype == DType::Float32) return aoti_torch_dtype_float32();
  return dtype == DType::Float16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

int32_t device_type_of(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

int32_t device_of(const Tensor& input) {
  require(device_type_of(input) == device_type(), "the input", "be on the same CUDA device as the other tensors");
  return input.get_device_index();
}

}  // namespace

DType dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return DType::Float32;
  if (type == ScalarType::Half) return DType::Float16;
  require(type == ScalarType::BFloat16, "every tensor", "be float32, float16 or bfloat16 unless the input is float64");
  return DType::BFloat16;
}

Shape shape_of(const Tensor& maps, const char* name) {
  require(maps.dim() == 4 && maps.numel() > 0, name, "have shape (N, C, H, W) and not be empty");
  const Sizes s = maps.sizes();
  require(maps.numel() / s[1] <= kMostPixels && s[1] <= kMostChannels, name,
          "have at most 2^30 pixels in its batch and 2^24 channels");
  return {int(s[0]), int(s[1]), int(s[2]), int(s[3])};
}

Map map_of(const Tensor& maps, bool last, int first_channel) {
  const Sizes s = maps.sizes();
  const int64_t pixels = s[2] * s[3], channel = last ? 1 : pixels;
  return {(any(maps) + first_channel * channel).data, s[1] * pixels, channel, last ? int(s[1]) : 1};
}

Filters filters_of(const Tensor& weight, int64_t first_output, int64_t first_input) {
  const Sizes s = weight.sizes();
  const bool last = is_channels_last(weight);
  const int64_t taps = s[2] * s[3], output = s[1] * taps, input = last ? 1 : taps;
  return {any(weight) + (first_output * output + first_input * input), output, input, last ? s[1] : 1};
}

Tensor view(const Tensor& tensor, Sizes sizes, Sizes strides, int64_t offset) {
  AtenTensorHandle result = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), sizes.size(), sizes.data(), strides.data(), offset, &result));
  return Tensor(result);
}

Tensors present(std::initializer_list<MaybeTensor> gradients) {
  Tensors result;
  for (const MaybeTensor& gradient : gradients) {
    if (gradient) result.push_back(*gradient);
  }
  return result;
}

Call::Call(const Tensor& input) : device_(device_of(input)), guard_(device_), stream_(current_stream(device_)) {}

bool Call::holds(const Tensor& tensor) const {
  return device_type_of(tensor) == device_type() && tensor.get_device_index() == device_;
}

void Call::expect(const Tensor& tensor, const char* name) const {
  require(holds(tensor), name, "be on the input's device");
  require(tensor.scalar_type() != ScalarType::Double, name, "not be float64 unless the input is");
  dtype_of(tensor);
}

void Call::expect(const Tensor& tensor, const char* name, Sizes sizes, std::optional<DType> dtype) const {
  expect(tensor, name);
  require(!dtype || dtype_of(tensor) == *dtype, name, "have the dtype that goes with the input's");
  if (!tensor.sizes().equals(sizes)) {
    require(false, name, ("have shape " + describe(sizes) + ", got " + describe(tensor.sizes())).c_str());
  }
}

void Call::expect_maps(const Tensor& tensor, const char* name, Shape s, std::optional<DType> dtype) const {
  const int64_t sizes[] = {s.images, s.channels, s.height, s.width};
  expect(tensor, name, Sizes(sizes, 4), dtype);
}

Tensor Call::empty(Sizes sizes, DType dtype, bool last) const {
  return allocate(sizes, DenseStrides(sizes, last).of, dtype);
}

Tensor Call::allocate(Sizes sizes, const int64_t* strides, DType dtype) const {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, code_of(dtype), device_type(), device_, &handle) !=
      AOTI_TORCH_SUCCESS) {
    // The stable ABI reports only that the allocation failed. Batch-size finders look for these first words.
    throw std::runtime_error("CUDA out of memory. crowdops could not allocate a tensor of shape " + describe(sizes));
  }
  const Tensor tensor(handle);
  after_allocation(tensor);
  return tensor;
}

Tensor Call::empty(Shape s, DType dtype, bool last) const {
  const int64_t sizes[] = {s.images, s.channels, s.height, s.width};
  return empty(Sizes(sizes, 4), dtype, last);
}

Tensor Call::zeros(Shape shape, DType dtype, bool last) const {
  const Tensor tensor = empty(shape, dtype, last);
  TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get()));
  return tensor;
}

MaybeTensor Call::gradient(const MaybeTensor& tensor, int64_t needs, int index) const {
  if (!tensor || !(needs >> index & 1)) return std::nullopt;
  const bool last = is_channels_last(*tensor);
  // The very same strides where that is possible: DDP compares even those of axes of size 1.
  if (is_dense(*tensor, last)) return allocate(tensor->sizes(), tensor->strides().data(), dtype_of(*tensor));
  return empty(tensor->sizes(), dtype_of(*tensor), last);
}

Tensor Call::dense(const Tensor& tensor, bool last) const {
  return is_dense(tensor, last) ? tensor : copy(tensor, last);
}

Tensor Call::copy(const Tensor& tensor, bool last) const {
  const Tensor copy = empty(tensor.sizes(), dtype_of(tensor), last);
  if (tensor.dim() == 4 && is_dense(tensor, !last)) {
    const Shape s = shape_of(tensor, "a tensor");
    const int rows = last ? s.channels : s.pixels(), columns = last ? s.pixels() : s.channels;
    transpose({tensor.data_ptr(), copy.data_ptr(), s.images, rows, columns}, dtype_of(tensor), stream_);
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), 0));
  }
  return copy;
}

Any Call::parameter(const MaybeTensor& tensor, const char* name, int64_t count) {
  if (!tensor) return {};
  expect(*tensor, name);
  if (tensor->numel() != count) {
    require(false, name, ("hold " + std::to_string(count) + " value(s), got " + describe(tensor->sizes())).c_str());
  }
  return any(hold(dense(*tensor, false)));
}

const float* Call::upstream(const Tensor& grad, int64_t count) {
  const Any array = parameter(grad, "grad", count);
  require(array.dtype == DType::Float32, "grad", "be float32");
  return static_cast<const float*>(array.data);
}

float* Call::kept(const Tensors& kept, size_t index, Sizes sizes) {
  require(index < kept.size(), "kept", "be what the forward returned");
  expect(kept[index], "kept", sizes, DType::Float32);
  return floats(hold(dense(kept[index], false)));
}

void Call::sum_channels(Map maps, Shape shape, Format format, Any out) {
  const Tiling tiling = format.fit(shape, {maps}).tile(shape);
  float* partial = scratch<float>(int64_t(shape.channels) * tiling.parts());
  channel_sums({tiling, maps, {}, partial}, format, stream_);
  sum_parts({partial, shape.channels, tiling.parts(), out}, stream_);
}

}  // namespace crowdops
