#include "common/tensor.h"
#include "density_map/density_map.h"

namespace crowdops {
namespace {

// Calls run(crowds, its first image) for as many images at a time as a launch takes.
template <class Run>
void for_each_crowd(Call& call, const Tensor& points, Sizes counts, Run run) {
  int64_t total = 0;
  for (int64_t count : counts) {
    require(count >= 0 && count <= kMostPixels - total, "counts", "not be negative, and add up to at most 2^30");
    total += count;
  }
  call.expect(points, "points", {total, 2}, DType::Float32);
  Tensor dense = call.dense(points);
  if (!aligned(dense.data_ptr(), DType::Float32, 2, {})) dense = call.copy(dense, false);
  Crowds crowds = {floats(dense)};
  for (size_t image = 0; image < counts.size(); image += crowds.images) {
    crowds.first[0] = crowds.first[crowds.images];
    crowds.images = std::min<size_t>(counts.size() - image, Crowds::kMostImages);
    for (int i = 0; i < crowds.images; ++i) crowds.first[i + 1] = crowds.first[i] + counts[image + i];
    run(crowds, image);
  }
}

Tensor sigmas(const Tensor& points, Sizes counts, double low, double high) {
  Call call(points);
  const Tensor sigma = call.empty({points.numel() / 2});
  for_each_crowd(call, points, counts, [&](const Crowds& crowds, int64_t) {
    adaptive_sigma({crowds, float(low), float(high), floats(sigma)}, call.stream());
  });
  return sigma;
}

Tensor maps(const Tensor& points, const Tensor& sigma, Sizes counts, int64_t height, int64_t width, int64_t stride) {
  Call call(points);
  for (int64_t value : {height, width, stride}) {
    require(value >= 1 && value <= 1 << 24, "size and stride", "be between 1 and 2^24");
  }
  call.expect(sigma, "sigma", {points.numel() / 2}, DType::Float32);
  const int64_t rows = ceil_div(height, stride), columns = ceil_div(width, stride);
  const Tensor spreads = call.dense(sigma), density = call.empty({int64_t(counts.size()), 1, rows, columns});
  for_each_crowd(call, points, counts, [&](const Crowds& crowds, int64_t image) {
    float* own = floats(density) + image * rows * columns;
    density_map({crowds, floats(spreads), int(height), int(width), int(stride), own}, call.stream());
  });
  return density;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def("adaptive_sigma(Tensor points, SymInt[] counts, float low, float high) -> Tensor");
  library.def(
      "density_map(Tensor points, Tensor sigma, SymInt[] counts, SymInt height, SymInt width, SymInt stride) -> "
      "Tensor");
}

CROWDOPS_IMPL(library) {
  library.impl("adaptive_sigma", TORCH_BOX(&sigmas));
  library.impl("density_map", TORCH_BOX(&maps));
}

}  // namespace crowdops
