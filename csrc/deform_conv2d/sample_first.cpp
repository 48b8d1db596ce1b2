// Forward: the columns C_k = S_k x; then y = C·Wᵀ, one product a group.
// Backward: grad_W = gradᵀ·C, with C gathered again; D = grad·W; grad_x = Σ_k S_kᵀ D_k. The slopes come from x and D.
#include "common/dense_ops.h"
#include "deform_conv2d/algorithms.h"

namespace crowdops {
namespace {

Plan plan_of(const Convolution& c) {
  const int taps = c.geometry.taps;
  const int64_t channel_bytes = int64_t(c.out.pixels()) * taps * size_of(c.format.dtype);
  return Plan(c.in.images, c.in.channels, c.in.channels / c.groups, taps, channel_bytes, c.workspace);
}

// Some input channels: `groups` groups of `width` each. A row of the columns is (group, tap, channel).
struct Piece {
  const Convolution& c;
  Range channels;
  int width, groups, first_input;
  int64_t outputs, first_output, depth;  // `outputs` and `depth` are a group's

  Piece(const Convolution& convolution, Range range) : c(convolution), channels(range) {
    const int group_channels = c.in.channels / c.groups;
    width = std::min(range.count, group_channels), groups = range.count / width;
    first_input = range.first % group_channels;
    outputs = c.out.channels / c.groups, first_output = range.first / group_channels * outputs;
    depth = int64_t(c.geometry.taps) * width;
  }

  int64_t pixels(Range batch) const { return int64_t(batch.count) * c.out.pixels(); }
  int64_t weight_count() const { return groups * outputs * depth; }
  Tensor empty_columns(Range batch) const { return c.call.empty({pixels(batch) * groups * depth}, c.format.dtype); }

  Matrices columns(const Tensor& buffer, Range batch) const {
    return {buffer, 0, groups, pixels(batch), depth, depth, groups * depth};
  }
  Matrices output(const Tensor& y, Range batch) const {
    const int64_t offset = int64_t(batch.first) * c.out.pixels() * c.out.channels + first_output;
    return {y, offset, groups, pixels(batch), outputs, outputs, c.out.channels};
  }
  Matrices weights(const Tensor& arranged, int64_t copy = 0) const {
    return {arranged, copy * weight_count(), groups, outputs, depth, outputs * depth, depth};
  }
  Filters filters(const Tensor& arranged) const { return {any(arranged), depth, 1, width}; }

  Pass pass(const Tensor& x, const Tensor& buffer, Range batch) const {
    Pass p = c.pass(batch, channels, c.in.channels);
    p.width = width;
    p.in = Convolution::rows(x, batch, channels, width);
    p.out = {buffer.data_ptr(), int(groups * depth), width, int(depth)};
    return p;
  }

  // `copies` may bring other work for the same launch.
  Tensor arrange(FilterCopies copies = {}) const {
    const Tensor arranged = c.call.empty({weight_count()}, c.format.dtype);
    const Filters from = filters_of(c.weight, first_output, first_input);
    copies.add({int(groups * outputs), width, c.geometry.taps, from, filters(arranged)});
    copy_filters(copies, c.call.stream());
    return arranged;
  }

  // Adds up `terms` arranged gradients into the caller's order.
  void restore(const Tensor& arranged, int terms, const Tensor& grad_weight) const {
    const Filters to = filters_of(grad_weight, first_output, first_input);
    FilterCopies copies;
    copies.add({int(groups * outputs), width, c.geometry.taps, filters(arranged), to, terms, weight_count()});
    copy_filters(copies, c.call.stream());
  }
};

}  // namespace

void sample_first(const Convolution& c, const Tensor& y) {
  const Plan plan = plan_of(c);
  const Tensor buffer = Piece(c, plan.pieces[0]).empty_columns(plan.batches[0]);
  const Tensor bias = c.bias.data ? c.call.empty({c.out.channels}, c.format.dtype) : Tensor();
  for (const Range channels : plan.pieces) {
    const Piece piece(c, channels);
    FilterCopies cast_bias;
    if (c.bias.data && channels.first == 0) cast_bias.add({c.out.channels, 1, 1, {c.bias, 1}, {any(bias), 1}});
    const Matrices weights = piece.weights(piece.arrange(cast_bias)).t();
    for (const Range batch : plan.batches) {
      gather(piece.pass(c.x, buffer, batch), c.call.stream());
      const Matrices out = piece.output(y, batch), columns = piece.columns(buffer, batch);
      if (piece.first_input > 0) {
        multiply_add(out, columns, weights);
      } else if (c.bias.data) {
        multiply_add(out, {bias, piece.first_output, out.batch, out.rows, out.columns, out.columns, 0}, columns,
                     weights);
      } else {
        multiply(out, columns, weights);
      }
    }
  }
}

void sample_first_backward(const Convolution& c, const Gradients& gradients) {
  const Plan plan = plan_of(c);
  const SlopeSums slope_sums(c, gradients, plan.pieces.size());
  const Tensor buffer = Piece(c, plan.pieces[0]).empty_columns(plan.batches[0]);
  const int64_t terms = plan.batches.size();
  for (size_t done = 0; done < plan.pieces.size(); ++done) {
    const Piece piece(c, plan.pieces[done]);
    if (gradients.weight) {
      const Tensor grad_weights = c.call.empty({terms * piece.weight_count()}, c.format.dtype);
      for (int b = 0; b < terms; ++b) {
        const Range batch = plan.batches[b];
        gather(piece.pass(c.x, buffer, batch), c.call.stream());
        multiply(piece.weights(grad_weights, b), piece.output(gradients.grad, batch).t(), piece.columns(buffer, batch));
      }
      piece.restore(grad_weights, terms, *gradients.weight);
    }
    if (!gradients.x && !gradients.need_slopes()) continue;
    const Tensor weights = piece.arrange();
    for (const Range batch : plan.batches) {
      multiply(piece.columns(buffer, batch), piece.output(gradients.grad, batch), piece.weights(weights));
      slope_sums.add(piece.pass(c.x, buffer, batch), batch, done);
      if (gradients.x) pull(piece.pass(*gradients.x, buffer, batch), c.call.stream());
    }
  }
}

}  // namespace crowdops
