// The joins of the strip block: norms, upsamplings, sum and ReLU of both branches in one pass.
//
// Bilinear weights add up to 1, so a norm is applied after the interpolation, once a pixel. The backward of the
// four poolings is the same gather with another filter. Their forward, and the upsamplings' backward, is `shrink`.
#include "norm_act/affine.cuh"
#include "strip_block/strip_block.h"
#include "strip_pool/bins.cuh"

namespace crowdops {
namespace {

template <Filter F, class A>
__device__ __forceinline__ Floats<A::V> enlarge(const Sweep<A>& sweep, const Term& small, int y, int x) {
  const Bins<F> down{small.down}, across{small.across};
  const Span rows = down.bins_of(y), columns = across.bins_of(x);
  Floats<A::V> sum = {};
#pragma unroll 1
  for (int i = rows.first; i < rows.end; ++i) {
    const float weight = down.weight(i, y);
#pragma unroll 1
    for (int j = columns.first; j < columns.end; ++j) {
      sum.add(weight * across.weight(j, x), sweep.load(small.map, i * small.across.bins + j).floats());
    }
  }
  return sum;
}

template <class A, Filter F>
__global__ void __launch_bounds__(kThreads, 2) expand_kernel(const __grid_constant__ ExpandJobs jobs) {
  const ExpandJob& job = jobs.job[blockIdx.y];
  const Sweep<A> sweep(job.tiling);
  Coefficients<A::V, 4> norms = {};  // a scale for each term, and the sum of their shifts
  if constexpr (F == Filter::Tent) {
    norms = sweep.template per_channel<4>([&](int c) {
      Floats<4> joined = {};
#pragma unroll
      for (int t = 0; t < 3; ++t) {
        const auto own = coefficients(t == 0 ? job.full.norm : job.small[t - 1].norm, c);
        joined[t] = own[kNormScale], joined[3] += own[kNormBias] - own[kNormMean] * own[kNormScale];
      }
      return joined;
    });
  }
  for (int pixel = sweep.first; pixel < sweep.end; pixel += sweep.step) {
    const auto full = sweep.load_optional(job.full.map, pixel);
    const int y = pixel / job.full.across.size, x = pixel % job.full.across.size;
    const auto a = enlarge<F>(sweep, job.small[0], y, x), b = enlarge<F>(sweep, job.small[1], y, x);
    const auto own = full.floats();
    sweep.store(job.out, pixel, make_floats<A::V>([&](int i) {
                  if (F == Filter::Box) return own[i] + a[i] + b[i];
                  return relu(norms.of[3][i] + norms.of[0][i] * own[i] + norms.of[1][i] * a[i] + norms.of[2][i] * b[i]);
                }));
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) shortcut_backward_kernel(const __grid_constant__ ShortcutBackward p) {
  const Sweep<A> sweep(p.tiling);
  sweep.template each<2>(
      [&](int at) { return Packs<A, 3>{sweep.load(p.grad, at), sweep.load(p.y, at), sweep.load(p.grad_x, at)}; },
      [&](int at, const Packs<A, 3>& in) {
        const auto grad = in.of[0].floats(), y = in.of[1].floats(), sum = in.of[2].floats();
        sweep.store(p.grad_x, at, make_floats<A::V>([&](int i) { return sum[i] + relu_backward(y[i], grad[i]); }));
      });
}

}  // namespace

void expand(const ExpandJobs& jobs, Filter filter, Format format, Stream stream) {
  with_access(format.dtype, format.wide, [&](auto access) {
    using A = decltype(access);
    const auto kernel = filter == Filter::Box ? expand_kernel<A, Filter::Box> : expand_kernel<A, Filter::Tent>;
    launch(kernel, sweep_grid(jobs), kThreads, stream, jobs);
  });
}

void shortcut_backward(const ShortcutBackward& p, Format format, Stream stream) {
  with_format(format, [&](auto access) {
    launch(shortcut_backward_kernel<decltype(access)>, blocks_for(p.tiling), kThreads, stream, p);
  });
}

}  // namespace crowdops
