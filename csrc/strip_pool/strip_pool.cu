// Poolings of any bins, several in one launch: a few lanes of a warp share the pixels of one bin.
//
// The jobs of a launch read the same map at about the same time, so all but the first find it in L2.
#include "common/sweep.cuh"
#include "strip_pool/bins.cuh"

namespace crowdops {
namespace {

template <class A, Filter F>
__global__ void __launch_bounds__(kThreads) shrink_kernel(const __grid_constant__ ShrinkJobs jobs) {
  using T = typename A::T;
  const ShrinkJob& job = jobs.job[blockIdx.y];
  const int team = job.slots * job.lanes, tiles = ceil_div(job.channels / A::V, job.slots);
  const int bins = job.bin_rows * job.bin_columns;
  if (int64_t(blockIdx.x) * kThreads >= job.images * bins * tiles * team) return;
  const int64_t unit = thread_index() / team, image = unit / tiles / bins;
  const int bin = unit / tiles % bins, lane = threadIdx.x % team / job.slots;
  const int channel = (unit % tiles * job.slots + threadIdx.x % job.slots) * A::V;
  const bool exists = image < job.images && channel < job.channels;

  const Bins<F> down{job.height, job.bin_rows}, across{job.width, job.bin_columns};
  const int i = bin / job.bin_columns, j = bin % job.bin_columns;
  const Span rows = down.pixels_of(i), columns = across.pixels_of(j);
  const int count = exists && rows.count() > 0 && columns.count() > 0 ? rows.count() * columns.count() : 0;
  const auto read = [&](const Map& map, int pixel) {
    return load<A::V>(static_cast<const T*>(map.data) + image * map.image + int64_t(pixel) * map.pixel + channel).floats();
  };
  Floats<A::V> sum = {};
#pragma unroll 4
  for (int at = lane; at < count; at += job.lanes) {
    const int y = rows.first + at / columns.count(), x = columns.first + at % columns.count();
    auto value = read(job.map, y * job.width + x);
    if constexpr (F == Filter::Tent) {
      const auto gate = read(job.gate, y * job.width + x);
      value = make_floats<A::V>([&](int v) { return relu_backward(gate[v], value[v]); });
    }
    sum.add(F == Filter::Tent ? down.weight(i, y) * across.weight(j, x) : 1.f, value);
  }
  sum = warp_sum(sum, job.slots, team);
  if (!exists || lane > 0) return;
  if (F == Filter::Box) sum = make_floats<A::V>([&](int v) { return sum[v] / count; });
  T* out = static_cast<T*>(job.bins.data) + image * job.bins.image + int64_t(bin) * job.bins.pixel + channel;
  job.fold ? put(out, 0, sum.sum() / A::V) : store(out, sum);
}

template <class A>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ StripPoolBackward p) {
  const Sweep<A> sweep(p.tiling);
  const float per_column = 1.f / p.width, per_row = 1.f / p.height;
  const auto read = [&](const Map& strip, int at) {
    if constexpr (A::Last) {
      return sweep.load_optional(strip, at).floats();
    } else {
      return Floats<1>{strip.data ? get(sweep.address(strip, at), 0) : 0.f};
    }
  };
#pragma unroll 2
  for (int pixel = sweep.first; pixel < sweep.end; pixel += sweep.step) {
    int y = pixel / p.width, x = pixel % p.width;
    Floats<A::V> grad = {};
    if constexpr (A::Last) {
      grad.add(per_column, read(p.grad_rows, y));
      grad.add(per_row, read(p.grad_columns, x));
    } else {
#pragma unroll
      for (int i = 0; i < A::V; ++i) {  // a vector may run on into the next row
        grad[i] = per_column * read(p.grad_rows, y)[0] + per_row * read(p.grad_columns, x)[0];
        if (++x == p.width) x = 0, ++y;
      }
    }
    sweep.store(p.grad_x, pixel, grad);
  }
}

}  // namespace

void shrink(ShrinkJobs jobs, Filter filter, DType dtype, bool wide, Stream stream) {
  with_access(dtype, wide, [&](auto access) {
    using A = decltype(access);
    for (int i = 0; i < jobs.count; ++i) {
      ShrinkJob& job = jobs.job[i];
      const int64_t pixels = int64_t(ceil_div(job.height, job.bin_rows)) * ceil_div(job.width, job.bin_columns);
      // Slots cover at least a 32-byte sector; long bins take the rest of the warp, down to 8 pixels a lane.
      const int vectors = job.channels / A::V, sector = 32 / (A::V * size_of(dtype));
      job.lanes = power_of_two(ceil_div(pixels, 8), kWarp / power_of_two(vectors, sector));
      job.slots = power_of_two(vectors, kWarp / job.lanes);
    }
    const dim3 grid = grid_for(jobs, [](const ShrinkJob& job) {
      const int threads = ceil_div(job.channels / A::V, job.slots) * job.slots * job.lanes;
      return blocks_for(job.images * job.bin_rows * job.bin_columns * threads);
    });
    const auto kernel = filter == Filter::Box ? shrink_kernel<A, Filter::Box> : shrink_kernel<A, Filter::Tent>;
    launch(kernel, grid, kThreads, stream, jobs);
  });
}

void strip_pool_backward(const StripPoolBackward& p, Format format, Stream stream) {
  with_format(format, [&](auto access) {
    launch(backward_kernel<decltype(access)>, blocks_for(p.tiling), kThreads, stream, p);
  });
}

}  // namespace crowdops
