// Poolings of any bins, several in one launch: a few lanes of a warp share the pixels of one bin.
//
// The jobs of a launch read the same map at about the same time, so all but the first find it in L2.
#include "common/sweep.cuh"
#include "strip_pool/bins.cuh"

namespace crowdops {
namespace {

CROWDOPS_HOST_DEVICE int64_t threads_of(const ShrinkJob& job) {
  return job.images * job.down.bins * job.across.bins * job.tiles * job.team;
}

template <class A, Filter F>
__global__ void __launch_bounds__(kThreads) shrink_kernel(const __grid_constant__ ShrinkJobs jobs) {
  using T = typename A::T;
  const ShrinkJob& job = jobs.job[blockIdx.y];
  if (int64_t(blockIdx.x) * kThreads >= threads_of(job)) return;
  const int64_t unit = thread_index() / job.team, bin = unit / job.tiles, row = bin / job.across.bins;
  const int64_t image = row / job.down.bins;
  const int i = row % job.down.bins, j = bin % job.across.bins, lane = threadIdx.x % job.team / job.slots;
  const int channel = (unit % job.tiles * job.slots + threadIdx.x % job.slots) * A::V;
  const bool exists = image < job.images && channel < job.channels;

  const Bins<F> down{job.down}, across{job.across};
  const Span rows = down.pixels_of(i), columns = across.pixels_of(j);
  const int count = exists && rows.count() > 0 && columns.count() > 0 ? rows.count() * columns.count() : 0;
  struct Fetched {
    int y, x;
    Pack<T, A::V> value, gate;
  };
  const auto fetch = [&](int at) {
    const int y = rows.first + at / columns.count(), x = columns.first + at % columns.count();
    const auto read = [&](const Map& map) {
      const int64_t pixel = y * job.across.size + x;
      return load<A::V>(static_cast<const T*>(map.data) + (image * map.image + pixel * map.pixel + channel));
    };
    return Fetched{y, x, read(job.map), F == Filter::Tent ? read(job.gate) : Pack<T, A::V>{}};
  };
  Floats<A::V> sum = {};
  pipeline<4>(lane, count, job.lanes, fetch, [&](int, const Fetched& in) {
    const auto value = in.value.floats(), gate = in.gate.floats();
    if constexpr (F == Filter::Box) {
      sum.add(1.f, value);
    } else {
      sum.add(down.weight(i, in.y) * across.weight(j, in.x),
              make_floats<A::V>([&](int v) { return relu_backward(gate[v], value[v]); }));
    }
  });
  sum = warp_sum(sum, job.slots, job.team);
  if (!exists || lane > 0) return;
  const float share = 1.f / count;
  if (F == Filter::Box) sum = make_floats<A::V>([&](int v) { return sum[v] * share; });
  T* out = static_cast<T*>(job.bins.data) + image * job.bins.image + int64_t(i * job.across.bins + j) * job.bins.pixel +
           channel;
  job.fold ? put(out, 0, sum.sum() / A::V) : store(out, sum);
}

template <class A>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ StripPoolBackward p) {
  const Sweep<A> sweep(p.tiling);
  const float per_column = 1.f / int(p.width), per_row = 1.f / p.height;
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
      const int64_t pixels =
          ceil_div(int64_t(job.down.size), job.down.bins) * ceil_div(int64_t(job.across.size), job.across.bins);
      // Slots cover at least a 32-byte sector; long bins take the rest of the warp, down to 8 pixels a lane.
      const int vectors = job.channels / A::V, sector = 32 / (A::V * size_of(dtype));
      job.lanes = power_of_two(ceil_div(pixels, 8), kWarp / power_of_two(vectors, sector));
      job.slots = power_of_two(vectors, kWarp / job.lanes);
      job.team = job.slots * job.lanes, job.tiles = ceil_div(vectors, job.slots);
    }
    const dim3 grid = grid_for(jobs, [](const ShrinkJob& job) { return blocks_for(threads_of(job)); });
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
