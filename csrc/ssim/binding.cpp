#include <cmath>

#include "common/sums.h"
#include "common/tensor.h"
#include "ssim/ssim.h"

namespace crowdops {
namespace {

enum Reduction { kMean, kImage, kNone };

Window gaussian(int64_t size, double sigma) {
  require(size >= 1 && size <= kLargestWindow && size % 2 == 1, "window_size", "be odd and at most 31");
  require(sigma > 0, "sigma", "be above 0");
  Window window = {int(size / 2), size == 11 && sigma >= 1};
  double weights[kLargestWindow], total = 0;
  for (int k = 0; k < size; ++k) total += weights[k] = std::exp(-0.5 * std::pow((k - window.radius) / sigma, 2));
  for (int k = 0; k < size; ++k) window.weight[k] = weights[k] / total;
  return window;
}

class Comparison {
 public:
  Call call;
  Ssim p = {};

  Comparison(const Tensor& x, const Tensor& y, double data_range, int64_t window_size, double sigma, bool valid)
      : call(x), x_(x), y_(y) {
    p.shape = shape_of(x, "x"), p.dtype = dtype_of(x);
    require(int64_t(p.shape.width) * p.shape.channels < 1 << 28, "x", "have fewer than 2^28 values in a row of pixels");
    call.expect_maps(y, "y", p.shape, p.dtype);
    p.x = map_of(call.hold(call.dense(x)), is_channels_last(x));
    p.y = map_of(call.hold(call.dense(y)), is_channels_last(y));
    p.window = gaussian(window_size, sigma);
    p.c1 = std::pow(0.01 * data_range, 2), p.c2 = std::pow(0.03 * data_range, 2);
    p.margin = valid ? p.window.radius : 0;
    require(counted().height > 0 && counted().width > 0, "x", "be at least as large as a 'valid' window");
  }

  Shape counted() const {
    return {p.shape.images, p.shape.channels, p.shape.height - 2 * p.margin, p.shape.width - 2 * p.margin};
  }
  int64_t windows_per_image() const { return int64_t(p.shape.channels) * counted().pixels(); }
  double windows() const { return double(p.shape.images) * windows_per_image(); }

  // Runs the forward kernel, with `sums` rows of partial sums, and returns the slopes.
  Tensor forward(int64_t expected, int sums) {
    const Tensor slopes = call.empty(slope_sizes(expected));
    p.prepared = expected, p.slopes = expected ? floats(slopes) : nullptr;
    if (sums) p.partial = call.scratch<float>(sums * (p.shape.images * ssim_blocks_per_image(p)));
    ssim_forward(p, call.stream());
    return slopes;
  }

  Tensors backward(const Tensors& kept, int64_t expected, int64_t needs) {
    const MaybeTensor grad_x = call.gradient(x_, needs, 0), grad_y = call.gradient(y_, needs, 1);
    if (!grad_x && !grad_y) return {};
    if (needs & ~expected) {
      call.hold(forward(needs, 0));  // a graph that was traced without these gradients
    } else {
      p.prepared = expected, p.slopes = call.kept(kept, 0, slope_sizes(expected));
    }
    p.grad_x = map_of(grad_x, is_channels_last(x_)), p.grad_y = map_of(grad_y, is_channels_last(y_));
    ssim_backward(p, call.stream());
    return present({grad_x, grad_y});
  }

 private:
  std::vector<int64_t> slope_sizes(int64_t expected) const {
    require(expected >= 0 && expected <= 3, "expected", "be between 0 and 3");
    return {expected == 3 ? 4 : expected ? 3 : 0, p.shape.images, p.shape.channels, p.shape.height, p.shape.width};
  }

  const Tensor &x_, &y_;
};

Tensors ssim(const Tensor& x, const Tensor& y, double data_range, int64_t window_size, double sigma, bool valid,
             int64_t reduction, bool loss, int64_t expected) {
  require(reduction >= kMean && reduction <= kNone, "reduction", "be 0, 1 or 2");
  Comparison c(x, y, data_range, window_size, sigma, valid);
  if (reduction == kNone) {
    const Tensor map = c.call.empty(c.counted(), DType::Float32, false);
    c.p.map = floats(map), c.p.loss = loss;
    return {map, c.forward(expected, 0)};
  }
  const int64_t images = c.p.shape.images, outputs = reduction == kImage ? images : 1;
  const Tensor slopes = c.forward(expected, 1), mean = c.call.empty(Sizes(&images, reduction == kImage ? 1 : 0));
  const float scale = (loss ? 1 : -1) * outputs / c.windows();
  sum_parts({c.p.partial, outputs, images / outputs * ssim_blocks_per_image(c.p), any(mean), scale, loss ? 0.f : 1.f},
            c.call.stream());
  return {mean, slopes};
}

Tensors ssim_gradients(const Tensor& grad, const Tensor& x, const Tensor& y, const Tensors& kept, double data_range,
                       int64_t window_size, double sigma, bool valid, int64_t reduction, bool loss, int64_t expected,
                       int64_t needs) {
  Comparison c(x, y, data_range, window_size, sigma, valid);
  c.p.grad_per_image = reduction == kImage, c.p.grad_per_pixel = reduction == kNone;
  const int64_t images = c.p.shape.images;
  const int64_t outputs = c.p.grad_per_pixel ? images * c.windows_per_image() : c.p.grad_per_image ? images : 1;
  c.p.grad = c.call.upstream(grad, outputs), c.p.gap_factor = (loss ? 1 : -1) * outputs / c.windows();
  return c.backward(kept, expected, needs);
}

Tensors counting_loss(const Tensor& pred, const Tensor& target, double alpha, double beta, double data_range,
                      int64_t window_size, double sigma, bool valid, int64_t expected) {
  Comparison c(pred, target, data_range, window_size, sigma, valid);
  c.p.counting = true;
  const int images = c.p.shape.images;
  const Tensor slopes = c.forward(expected, kSsimSums), loss = c.call.empty(Sizes()), by_count = c.call.empty({images});
  counting_total({c.p.partial, images, ssim_blocks_per_image(c.p), float(alpha / c.windows()), float(beta),
                  floats(loss), floats(by_count)},
                 c.call.stream());
  return {loss, slopes, by_count};
}

Tensors counting_gradients(const Tensor& grad, const Tensor& pred, const Tensor& target, const Tensors& kept,
                           double alpha, double, double data_range, int64_t window_size, double sigma, bool valid,
                           int64_t expected, int64_t needs) {
  Comparison c(pred, target, data_range, window_size, sigma, valid);
  c.p.counting = true, c.p.count_slopes = c.call.kept(kept, 1, {c.p.shape.images});
  c.p.grad = c.call.upstream(grad, 1), c.p.gap_factor = alpha / c.windows();
  return c.backward(kept, expected, needs);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def(
      "ssim(Tensor x, Tensor y, float data_range, int window_size, float sigma, bool valid, int reduction, bool loss, "
      "int expected) -> Tensor[]");
  library.def(
      "ssim_backward(Tensor grad, Tensor x, Tensor y, Tensor[] kept, float data_range, int window_size, float sigma, "
      "bool valid, int reduction, bool loss, int expected, int needs) -> Tensor[]");
  library.def(
      "counting_loss(Tensor pred, Tensor target, float alpha, float beta, float data_range, int window_size, "
      "float sigma, bool valid, int expected) -> Tensor[]");
  library.def(
      "counting_loss_backward(Tensor grad, Tensor pred, Tensor target, Tensor[] kept, float alpha, float beta, "
      "float data_range, int window_size, float sigma, bool valid, int expected, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("ssim", TORCH_BOX(&ssim));
  library.impl("ssim_backward", TORCH_BOX(&ssim_gradients));
  library.impl("counting_loss", TORCH_BOX(&counting_loss));
  library.impl("counting_loss_backward", TORCH_BOX(&counting_gradients));
}

}  // namespace crowdops
