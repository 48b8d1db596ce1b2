// Sums in two stages and with no atomics, which is what makes them repeat bit for bit.
#include "common/sums.h"
#include "common/sweep.cuh"

namespace crowdops {
namespace {

template <class A>
__global__ void __launch_bounds__(kThreads) channel_sums_kernel(const __grid_constant__ ChannelSums p) {
  const Sweep<A> sweep(p.tiling);
  Floats<A::V> sums = {};
  sweep.each([&](int pixel) { return Packs<A, 2>{sweep.load(p.a, pixel), sweep.load_optional(p.b, pixel)}; },
             [&](int, const Packs<A, 2>& in) {
               const auto a = in.of[0].floats(), b = in.of[1].floats();
               sums = make_floats<A::V>([&](int i) { return sums[i] + a[i] * (p.b.data ? b[i] : 1.f); });
             });
  sweep.reduce(sums, p.partial);
}

__global__ void __launch_bounds__(kMostThreads) sum_parts_kernel(const SumParts p) {
  const float sum = block_sum_rows<1>(p.partial + blockIdx.x * p.parts, 0, p.parts)[0];
  if (threadIdx.x == 0) put(p.out, blockIdx.x, p.offset + p.scale * sum);
}

}  // namespace

void channel_sums(const ChannelSums& p, Format format, Stream stream) {
  with_format(format, [&](auto access) {
    launch(channel_sums_kernel<decltype(access)>, blocks_for(p.tiling), kThreads, stream, p);
  });
}

void sum_parts(const SumParts& p, Stream stream) {
  launch(sum_parts_kernel, blocks_for(p.outputs * kThreads), threads_to_sum(p.parts), stream, p);
}

}  // namespace crowdops
