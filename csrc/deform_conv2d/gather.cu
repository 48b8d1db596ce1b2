// S and Sᵀ, both as gathers: a thread owns one vector of one pixel of the result, and nobody else writes there.
//
// S reads the four corners of each tap. Sᵀ walks the lists of the four cells around an input pixel, all four at
// once, so that their dependent loads overlap.
#include "deform_conv2d/sample.cuh"

namespace crowdops {
namespace {

// Where the taps of one thread go: each into its own place, or all into one sum.
template <class A, bool Depthwise>
struct TapSink {
  const Pass& p;
  Column<typename A::T> column;
  int pixel, channel;
  Floats<A::V> sum = {};

  // `add` adds the tap's value to its argument.
  template <class Add>
  __device__ __forceinline__ void take(int tap, Add add) {
    if constexpr (Depthwise) {
      Floats<A::V> value = {};
      add(value);
      const auto scale = scale_of<A>(p, tap, channel);
      sum = make_floats<A::V>([&](int i) { return sum[i] + scale[i] * value[i]; });
    } else {
      add(sum);
      if (column.tap) store(column.at(pixel, tap), sum), sum = {};
    }
  }

  __device__ __forceinline__ void finish() const {
    if (!column.tap) store(column.at(pixel, 0), sum);
  }
};

template <class A, bool Depthwise>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Pass p) {
  const Geometry& g = p.geometry;
  const PixelThread<A> t(p, g.out_pixels());
  if (t.image >= p.images) return;
  const int64_t first_pixel = int64_t(t.image) * g.out_pixels();
  const Column<typename A::T> in(p.in, p.width, int64_t(t.image) * g.in_pixels(), t.channel);
  const Sample* samples = p.tables.samples + (first_pixel + t.pixel) * g.samples() + t.first_sample;
  TapSink<A, Depthwise> sink{p, {p.out, p.width, first_pixel, t.channel}, t.pixel, t.channel};
  if (p.bias.data) sink.sum = make_floats<A::V>([&](int i) { return get(p.bias, p.first_channel + t.channel + i); });

  constexpr int kBatch = 3;  // a row of the usual kernel: twelve loads in flight
  for (int first = 0; first < g.taps(); first += kBatch) {
    Sample sample[kBatch];
    Corners<A> corners[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sample[i] = first + i < g.taps() ? load_record(samples + first + i) : Sample{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) corners[i] = Corners<A>(in, g.x.size, sample[i], first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < g.taps()) sink.take(first + i, [&](auto& sum) { corners[i].add_to(sum, sample[i]); });
    }
  }
  sink.finish();
}

template <class A, bool Depthwise>
__global__ void __launch_bounds__(kThreads) pull_kernel(const __grid_constant__ Pass p) {
  const Geometry& g = p.geometry;
  const PixelThread<A> t(p, g.in_pixels());
  if (t.image >= p.images) return;
  const int64_t first_pixel = int64_t(t.image) * g.out_pixels();
  const Column<typename A::T> out(p.out, p.width, first_pixel, t.channel);
  const Link* links = p.tables.links + first_pixel * g.samples() + t.first_sample;
  // This pixel is corner 0 of `cell`, and corner j of the cell j / 2 rows above and j % 2 columns before it.
  const int row = g.x.size + 1, cell = t.pixel + t.pixel / g.x.size + row + 1;
  const int* heads = p.tables.heads + (int64_t(t.image) * g.cells() + cell) * g.samples() + t.first_sample;
  const auto head = [&](int j, int tap) {
    return tap < g.taps() ? read_global<int>(heads + tap - int64_t(j / 2 * row + j % 2) * g.samples()) : -1;
  };
  TapSink<A, Depthwise> sink{p, {p.in, p.width, int64_t(t.image) * g.in_pixels(), t.channel}, t.pixel, t.channel};

  int upcoming[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) upcoming[j] = head(j, 0);
  for (int tap = 0; tap < g.taps(); ++tap) {
    int at[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) at[j] = upcoming[j], upcoming[j] = head(j, tap + 1);
    sink.take(tap, [&](auto& sum) {
      while ((at[0] & at[1] & at[2] & at[3]) >= 0) {  // until all four are -1
        Link link[4] = {};
        Pack<typename A::T, A::V> value[4] = {};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (at[j] < 0) continue;
          link[j] = load_record(links + int64_t(at[j]) * g.samples() + tap);
          value[j] = load<A::V>(out.at(at[j], tap));
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (at[j] < 0) continue;
          sum.add(corner_weight(link[j], j), value[j].floats());
          at[j] = link[j].next;
        }
      }
    });
  }
  sink.finish();
}

}  // namespace

void gather(const Pass& p, Stream stream) {
  with_pass(p, [&](auto access, auto depthwise) {
    using A = decltype(access);
    const int64_t threads = int64_t(p.images) * p.geometry.out_pixels() * (p.channels / A::V);
    launch(gather_kernel<A, decltype(depthwise)::value>, blocks_for(threads), kThreads, stream, p);
  });
}

void pull(const Pass& p, Stream stream) {
  with_pass(p, [&](auto access, auto depthwise) {
    using A = decltype(access);
    const int64_t threads = int64_t(p.images) * p.geometry.in_pixels() * (p.channels / A::V);
    launch(pull_kernel<A, decltype(depthwise)::value>, blocks_for(threads), kThreads, stream, p);
  });
}

}  // namespace crowdops
