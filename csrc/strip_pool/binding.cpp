#include "common/tensor.h"
#include "strip_pool/strip_pool.h"

namespace crowdops {
namespace {

Shape rows_of(Shape s) { return {s.images, s.channels, s.height, 1}; }
Shape columns_of(Shape s) { return {s.images, s.channels, 1, s.width}; }

Tensors forward(const Tensor& input) {
  Call call(input);
  const Shape s = shape_of(input, "x");
  const Format format = format_of(input);
  const Tensor x = call.dense(input), rows = call.empty(rows_of(s), format.dtype, format.last),
               columns = call.empty(columns_of(s), format.dtype, format.last);
  const int vector = vector_of(format.dtype);
  const bool wide = aligned(x.data_ptr(), format.dtype, vector, {format.last ? s.channels : s.width});
  ShrinkJobs jobs;
  if (format.last) {
    jobs.add({s.images, s.channels, {s.height, s.height}, {s.width, 1}, map_of(x, true), map_of(rows, true)});
    jobs.add({s.images, s.channels, {s.height, 1}, {s.width, s.width}, map_of(x, true), map_of(columns, true)});
  } else {
    // Read as channels_last, a row is an image of W / v pixels of v channels, and a plane one of H pixels of W.
    const int v = wide ? vector : 1;
    const int64_t planes = int64_t(s.images) * s.channels;
    jobs.add({planes * s.height,
              v,
              {1, 1},
              {s.width / v, 1},
              {x.data_ptr(), s.width, 1, v},
              {rows.data_ptr(), 1},
              {},
              true});
    jobs.add({planes,
              s.width,
              {s.height, 1},
              {1, 1},
              {x.data_ptr(), s.pixels(), 1, s.width},
              {columns.data_ptr(), s.width}});
  }
  shrink(jobs, Filter::Box, format.dtype, wide, call.stream());
  return {rows, columns};
}

Tensors backward(const MaybeTensor& grad_rows, const MaybeTensor& grad_columns, const Tensor& x, const Tensors&,
                 int64_t needs) {
  Call call(x);
  const Shape s = shape_of(x, "x");
  Format format = format_of(x);
  const MaybeTensor grad_x = call.gradient(x, needs, 0);
  if (!grad_x) return {};
  const auto strip = [&](const MaybeTensor& grad, Shape shape) {
    if (!grad) return Map{};
    call.expect_maps(*grad, "grad", shape, format.dtype);
    const Map map = map_of(call.hold(call.dense(*grad, format.last)), format.last);
    if (format.last) format.fit(shape, {map});  // NCHW strips are read by single elements
    return map;
  };
  StripPoolBackward p = {{}, s.height, s.width, strip(grad_rows, rows_of(s)), strip(grad_columns, columns_of(s))};
  p.grad_x = map_of(grad_x, format.last);
  p.tiling = format.fit(s, {p.grad_x}).tile(s);
  strip_pool_backward(p, format, call.stream());
  return {*grad_x};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(crowdops, library) {
  library.def("strip_pool(Tensor x) -> Tensor[]");
  library.def(
      "strip_pool_backward(Tensor? grad_rows, Tensor? grad_columns, Tensor x, Tensor[] kept, int needs) -> Tensor[]");
}

CROWDOPS_IMPL(library) {
  library.impl("strip_pool", TORCH_BOX(&forward));
  library.impl("strip_pool_backward", TORCH_BOX(&backward));
}

}  // namespace crowdops
