// The norm, the ReLU and the max-pool in one pass each way.
//
// The backward keeps neither the activations nor the pool's indices: it finds both again from x. With the batch's
// own statistics it needs two sums first, and so runs twice; a frozen norm or a bias needs one run.
#include "norm_act/affine.cuh"

namespace crowdops {
namespace {

// The two instances of a trunk hold fewer registers than the one that does everything.
enum class Kind {
  Plain,   // a ReLU
  Pooled,  // a ReLU and a pool
  Joined,  // perhaps a residual, a gate, or no ReLU
};

// The pixels of x behind one pixel of y. At an odd edge some of the four repeat others.
template <bool Pool>
struct Window {
  static constexpr int kSize = Pool ? 4 : 1;
  int first, right = 0, down = 0;

  __device__ __forceinline__ Window(const NormJob& job, int pixel) : first(pixel) {
    if constexpr (Pool) {
      const Shape& shape = job.shape;
      const int y = pixel / job.pooled_width * 2, x = pixel % job.pooled_width * 2;
      first = y * shape.width + x, right = x + 1 < shape.width, down = y + 1 < shape.height ? shape.width : 0;
    }
  }

  __device__ __forceinline__ int pixel(int j) const { return first + j / 2 * down + j % 2 * right; }
  __device__ __forceinline__ bool is_new(int j) const { return (j / 2 == 0 || down) && (j % 2 == 0 || right); }
};

// The first largest norm(x) of a window, or its last NaN, as in PyTorch.
template <class A, int Size>
struct Largest {
  Floats<A::V> x, value;
  int place[A::V];

  template <int M, int N>
  __device__ __forceinline__ Largest(const Coefficients<A::V, M>& norm, const Packs<A, N>& packs) {
#pragma unroll
    for (int j = 0; j < Size; ++j) {
      const auto next = packs.of[j].floats();
#pragma unroll
      for (int i = 0; i < A::V; ++i) {
        // One rounding for certain, so that the backward finds the same signs and maxima as the forward.
        const float normed = fmaf(next[i] - norm.of[kNormMean][i], norm.of[kNormScale][i], norm.of[kNormBias][i]);
        if (j == 0 || normed > value[i] || isnan(normed)) x[i] = next[i], value[i] = normed, place[i] = j;
      }
    }
  }
};

// A window of x, followed by the same pixel of `others`.
template <bool Pool, class A, class... Maps>
__device__ __forceinline__ auto fetch(const Sweep<A>& sweep, const NormJob& job, int pixel, const Maps&... others) {
  const Window<Pool> window(job, pixel);
  Packs<A, Window<Pool>::kSize + sizeof...(others)> packs;
  int count = 0;
#pragma unroll
  for (; count < window.kSize; ++count) packs.of[count] = sweep.load(job.x, window.pixel(count));
  ((packs.of[count++] = sweep.load_optional(others, pixel)), ...);
  return packs;
}

template <class A, Kind K>
__global__ void __launch_bounds__(kThreads) apply_kernel(const __grid_constant__ NormJobs jobs) {
  constexpr bool Pool = K == Kind::Pooled, Joined = K == Kind::Joined;
  constexpr int kSize = Window<Pool>::kSize;
  const NormJob& job = jobs.job[blockIdx.y];
  if (blockIdx.x >= job.tiling.blocks()) return;
  const Sweep<A> sweep(job.tiling, true);
  const auto norm = sweep.template per_channel<kNormCoefficients>([&](int c) { return coefficients(job.norm, c); });
  sweep.template each<Pool ? 1 : 4>(
      [&](int pixel) { return fetch<Pool>(sweep, job, pixel, Joined ? job.residual : Map{}); },
      [&](int pixel, const auto& packs) {
        auto y = Largest<A, kSize>(norm, packs).value;
        if (Joined && job.residual.data) y.add(1.f, packs.of[kSize].floats());
        sweep.store(job.y, pixel, make_floats<A::V>([&](int i) { return relu(y[i]); }));
      });
}

// With g the gradient at the norm's output, a run with `Sum` makes Σg and Σg·(x - mean), and for a frozen norm
// grad_x too. A run without makes grad_x, from those sums if the statistics are the batch's.
template <class A, Kind K, bool Sum>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(const __grid_constant__ NormJobs jobs) {
  constexpr bool Pool = K == Kind::Pooled, Joined = K == Kind::Joined;
  constexpr int V = A::V, kSize = Window<Pool>::kSize;
  const NormJob& job = jobs.job[blockIdx.y];
  if (blockIdx.x >= job.tiling.blocks()) return;
  const Sweep<A> sweep(job.tiling, !Sum);
  const auto norm = sweep.template per_channel<kNormCoefficients + 2>([&](int c) {
    const auto totals = make_floats<2>(
        [&](int row) { return !Sum && job.statistics ? get(job.totals, row * job.shape.channels + c) : 0.f; });
    const auto own = coefficients(job.norm, c);
    return Floats<kNormCoefficients + 2>{own[0], own[1], own[2], totals[0], totals[1]};
  });
  const auto &mean = norm.of[kNormMean], &scale = norm.of[kNormScale];
  const bool write = job.grad_x.data && !(Sum && job.statistics), gated = Joined && job.gate.data;
  Floats<V> sum = norm.of[kNormCoefficients], weighted = norm.of[kNormCoefficients + 1];
  sweep.template each<Pool     ? 1
                      : Joined ? 2
                               : 4>(
      [&](int pixel) { return fetch<Pool>(sweep, job, pixel, job.grad, Joined ? job.gate : Map{}); },
      [&](int pixel, const auto& packs) {
        const Largest<A, kSize> largest(norm, packs);
        const auto gate = gated ? packs.of[kSize + 1].floats() : largest.value;
        auto g = packs.of[kSize].floats();
#pragma unroll
        for (int i = 0; i < V; ++i) {
          if (!Joined || job.relu) g[i] = relu_backward(gate[i], g[i]);
          if (Sum) sum[i] += g[i], weighted[i] += g[i] * (largest.x[i] - mean[i]);
        }
        if (!write) return;
        const Window<Pool> window(job, pixel);
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          if (!window.is_new(j)) continue;
          const auto x = packs.of[j].floats();
          sweep.store(job.grad_x, window.pixel(j), make_floats<V>([&](int i) {
                        const float own = largest.place[i] == j ? g[i] : 0.f;
                        return scale[i] *
                               (Sum || !job.statistics ? own : own - sum[i] - (x[i] - mean[i]) * weighted[i]);
                      }));
        }
      });
  if constexpr (Sum) {
    sweep.reduce(sum, job.partial, 0);
    sweep.reduce(weighted, job.partial, 1);
  }
}

__global__ void __launch_bounds__(kMostThreads) finish_backward_kernel(const __grid_constant__ NormJobs jobs) {
  const NormJob& job = jobs.job[blockIdx.y];
  const int channel = blockIdx.x;
  if (channel >= job.shape.channels) return;
  const auto sums = total_of_channel(job, channel);
  if (threadIdx.x > 0) return;
  const float count = job.shape.images * job.shape.pixels(),
              inverse = inverse_deviation(job.norm, {job.norm.variance, channel});
  put(job.grad_bias, channel, sums[0]);
  put(job.grad_weight, channel, sums[1] * inverse);
  job.totals[channel] = sums[0] / count;
  job.totals[job.shape.channels + channel] = sums[1] * inverse * inverse / count;
}

// Calls f(access, kind). A pool along vectors of pixels does not exist: `Norms` gives NCHW maps single elements.
template <class F>
void with_kind(const NormJobs& jobs, Format format, bool pool, F f) {
  const auto plain = [](const NormJob& job) { return job.relu && !job.residual.data && !job.gate.data; };
  with_format(format, [&](auto access) {
    using A = decltype(access);
    if constexpr (A::Last || A::V == 1) {
      if (pool) return f(access, std::integral_constant<Kind, Kind::Pooled>{});
    }
    if constexpr (A::Last && A::V > 1) {
      if (std::all_of(jobs.begin(), jobs.end(), plain)) return f(access, std::integral_constant<Kind, Kind::Plain>{});
    }
    f(access, std::integral_constant<Kind, Kind::Joined>{});
  });
}

}  // namespace

void norm_apply(const NormJobs& jobs, Format format, bool pool, Stream stream) {
  with_kind(jobs, format, pool, [&](auto access, auto kind) {
    launch(apply_kernel<decltype(access), decltype(kind)::value>, sweep_grid(jobs), kThreads, stream, jobs);
  });
}

void norm_backward(const NormJobs& jobs, Format format, bool pool, Stream stream) {
  const bool sum = std::any_of(jobs.begin(), jobs.end(), [](const NormJob& job) { return job.needs_sums(); });
  const bool write = std::any_of(jobs.begin(), jobs.end(), [](const NormJob& job) { return job.grad_x.data; });
  with_kind(jobs, format, pool, [&](auto access, auto kind) {
    using A = decltype(access);
    constexpr Kind kKind = decltype(kind)::value;
    if (sum) {
      launch(backward_kernel<A, kKind, true>, sweep_grid(jobs), kThreads, stream, jobs);
      launch(finish_backward_kernel, channel_grid(jobs), threads_to_finish(jobs), stream, jobs);
    }
    if (write && (!sum || jobs.job[0].statistics)) {
      launch(backward_kernel<A, kKind, false>, sweep_grid(jobs), kThreads, stream, jobs);
    }
  });
}

}  // namespace crowdops
