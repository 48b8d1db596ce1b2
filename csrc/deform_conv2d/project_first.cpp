// Forward: Z = x·Wᵀ, with a column for each tap and output channel; then y = Σ_k S_k Z_k.
// Backward: G_k = S_kᵀ grad; then grad_x = G·W and grad_W = Gᵀ·x. The slopes come from Z.
#include "common/dense_ops.h"
#include "deform_conv2d/algorithms.h"

namespace crowdops {
namespace {

Plan plan_of(const Convolution& c) {
  const int taps = c.geometry.taps;
  const int64_t channel_bytes = int64_t(c.in.pixels()) * taps * size_of(c.format.dtype);
  return Plan(c.in.images, c.out.channels, c.out.channels, taps, channel_bytes, c.workspace);
}

// Some output channels. Z's columns, like the rows of the arranged weights, are (tap, the rider's and then these).
struct Piece {
  const Convolution& c;
  Range channels;
  const Rider* rider;  // only the first piece has it
  int extra, width;
  int64_t columns;

  Piece(const Convolution& convolution, Range range, const Rider* any_rider)
      : c(convolution),
        channels(range),
        rider(range.first == 0 ? any_rider : nullptr),
        extra(rider ? rider->columns : 0),
        width(extra + range.count),
        columns(int64_t(c.geometry.taps) * width) {}

  Tensor empty_z(Range batch) const { return c.call.empty({batch.count * c.in.pixels() * columns}, c.format.dtype); }
  Tensor empty_weights(int64_t copies) const {
    return c.call.empty({copies * columns * c.in.channels}, c.format.dtype);
  }

  Matrices input(const Tensor& x, Range batch) const {
    const int64_t pixels = c.in.pixels(), depth = c.in.channels;
    return {x, batch.first * pixels * depth, 1, batch.count * pixels, depth, 0, depth};
  }
  Matrices projection(const Tensor& z, Range batch) const {
    return {z, 0, 1, int64_t(batch.count) * c.in.pixels(), columns, 0, columns};
  }
  Matrices weights(const Tensor& arranged, int64_t copy = 0) const {
    return {arranged, copy * columns * c.in.channels, 1, columns, c.in.channels, 0, c.in.channels};
  }
  Filters filters(const Tensor& arranged, int64_t first) const {
    return {any(arranged) + first * c.in.channels, c.in.channels, 1, int64_t(width) * c.in.channels};
  }
  Rows rows(const Tensor& z, int first) const { return {(any(z) + first).data, int(columns), width, channels.count}; }

  Pass pass(const Tensor& z, const Tensor& y, Range batch) const {
    Pass p = c.pass(batch, channels, c.out.channels);
    p.in = rows(z, extra), p.out = Convolution::rows(y, batch, channels, channels.count);
    return p;
  }

  Tensor arrange() const {
    const Tensor arranged = empty_weights(1);
    const int inputs = c.in.channels, taps = c.geometry.taps;
    FilterCopies copies;
    copies.add({channels.count, inputs, taps, filters_of(c.weight, channels.first), filters(arranged, extra)});
    if (rider) {
      const int outputs = rider->weight.size(0);
      copies.add({outputs, inputs, taps, filters_of(rider->weight), filters(arranged, 0)});
      copies.add({extra - outputs, inputs, taps, {}, filters(arranged, outputs), 0});
    }
    copy_filters(copies, c.call.stream());
    return arranged;
  }

  // Adds up `terms` arranged gradients into the caller's order.
  void restore(const Tensor& arranged, int terms, const MaybeTensor& grad_weight) const {
    FilterCopies copies;
    const auto add = [&](int outputs, int first, Filters to) {
      copies.add(
          {outputs, c.in.channels, c.geometry.taps, filters(arranged, first), to, terms, columns * c.in.channels});
    };
    if (grad_weight) add(channels.count, extra, filters_of(*grad_weight, channels.first));
    if (rider && rider->grad_weight) add(rider->weight.size(0), 0, filters_of(*rider->grad_weight));
    copy_filters(copies, c.call.stream());
  }
};

}  // namespace

MaybeTensor project_first(const Convolution& c, const Tensor& y, bool keep, const Rider* rider) {
  const Plan plan = plan_of(c);
  const Tensor z = Piece(c, plan.pieces[0], rider).empty_z(plan.batches[0]);
  for (const Range channels : plan.pieces) {
    const Piece piece(c, channels, rider);
    const Tensor weights = piece.arrange();
    for (const Range batch : plan.batches) {
      multiply(piece.projection(z, batch), piece.input(c.x, batch), piece.weights(weights).t());
      if (piece.rider) rider->run(piece.rows(z, 0), batch);
      Pass pass = piece.pass(z, y, batch);
      pass.bias = c.bias;
      gather(pass, c.call.stream());
    }
  }
  return keep && plan.single() ? MaybeTensor(z) : std::nullopt;
}

void project_first_backward(const Convolution& c, const Gradients& gradients, const MaybeTensor& kept,
                            const Rider* rider) {
  const Plan plan = plan_of(c);
  const SlopeSums slope_sums(c, gradients, plan.pieces.size());
  const Tensor g = Piece(c, plan.pieces[0], rider).empty_z(plan.batches[0]);
  if (kept) {
    c.call.expect(*kept, "kept", g.sizes(), c.format.dtype);
    require(plan.single() && kept->is_contiguous(), "kept", "be what the forward returned");
  }
  const bool project_again = gradients.need_slopes() && !kept;
  // Backwards, so that the rider's piece comes last, when the slopes are complete.
  for (size_t done = 0; done < plan.pieces.size(); ++done) {
    const Piece piece(c, plan.pieces[plan.pieces.size() - 1 - done], rider);
    const bool need_weights = gradients.weight || (piece.rider && rider->grad_weight);
    const Tensor weights = project_again || gradients.x ? piece.arrange() : Tensor();
    const Tensor grad_weights = need_weights ? piece.empty_weights(plan.batches.size()) : Tensor();
    for (size_t b = 0; b < plan.batches.size(); ++b) {
      const Range batch = plan.batches[b];
      const Matrices x = piece.input(c.x, batch), projection = piece.projection(g, batch);
      if (project_again) multiply(projection, x, piece.weights(weights).t());
      slope_sums.add(piece.pass(kept ? *kept : g, gradients.grad, batch), batch, done);
      if (gradients.x || gradients.weight) pull(piece.pass(g, gradients.grad, batch), c.call.stream());
      if (piece.rider && gradients.need_slopes()) rider->run(piece.rows(g, 0), batch);
      if (gradients.x) {
        const Matrices grad_x = piece.input(*gradients.x, batch), w = piece.weights(weights);
        done == 0 ? multiply(grad_x, projection, w) : multiply_add(grad_x, projection, w);
      }
      if (need_weights) multiply(piece.weights(grad_weights, b), projection.t(), x);
    }
    if (need_weights) piece.restore(grad_weights, plan.batches.size(), gradients.weight);
  }
}

}  // namespace crowdops
