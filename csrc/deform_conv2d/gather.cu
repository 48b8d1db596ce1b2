// S and Sᵀ, both as gathers: a thread owns one vector of one pixel of the result, and nobody else writes there.
//
// S reads the four corners of each tap. Sᵀ walks the lists of the four cells around an input pixel, all four at
// once, so that their dependent loads overlap.
#include "deform_conv2d/sample.cuh"

namespace crowdops {
namespace {

// A thread takes one vector of channels of one of `pixels` pixels an image.
template <class A>
struct PixelThread {
  int image, pixel, channel, first_sample;

  __device__ __forceinline__ PixelThread(const Pass& p, const Divisor& pixels) {
    const int row = thread_index() / p.lanes;
    image = row / pixels, pixel = row % pixels, channel = thread_index() % p.lanes * A::V;
    first_sample = (p.first_channel + channel) / p.offset_group_channels * p.geometry.taps;
  }
};

// Where the taps of one thread go: each into its own place, all into one sum, or into a sum with weights.
enum class Taps { Apart, Summed, Weighted };

template <class A, Taps Mode>
struct TapSink {
  const Pass& p;
  Column<typename A::T> column;
  int pixel, channel;
  Floats<A::V> sum = {};

  // `add` adds the tap's value to its argument.
  template <class Add>
  __device__ __forceinline__ void take(int tap, Add add) {
    if constexpr (Mode == Taps::Weighted) {
      Floats<A::V> value = {};
      add(value);
      const auto scale = scale_of<A>(p, tap, channel);
      sum = make_floats<A::V>([&](int i) { return sum[i] + scale[i] * value[i]; });
    } else {
      add(sum);
      if (Mode == Taps::Apart) store(column.at(pixel, tap), sum), sum = {};
    }
  }

  __device__ __forceinline__ void finish() const {
    if (Mode != Taps::Apart) store(column.at(pixel, 0), sum);
  }
};

template <class A, Taps Mode>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Pass p) {
  const Geometry& g = p.geometry;
  const PixelThread<A> t(p, g.out_pixels);
  if (t.image >= p.images) return;
  const int64_t first_pixel = int64_t(t.image) * g.out_pixels;
  const Column<typename A::T> in(p.in, p.width, int64_t(t.image) * g.in_pixels, t.channel);
  const Sample* samples = p.tables.samples + (first_pixel + t.pixel) * g.samples + t.first_sample;
  TapSink<A, Mode> sink{p, {p.out, p.width, first_pixel, t.channel}, t.pixel, t.channel};
  if (Mode != Taps::Apart && p.bias.data) {
    with_elements(p.bias, [&](const auto* bias) {
      sink.sum = make_floats<A::V>([&](int i) { return get(bias + p.first_channel + t.channel, i); });
    });
  }

  constexpr int kBatch = 3;  // a row of the usual kernel: twelve loads in flight
  for (int first = 0; first < g.taps; first += kBatch) {
    Sample sample[kBatch];
    Corners<A> corners[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sample[i] = first + i < g.taps ? load_record(samples + first + i) : Sample{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) corners[i] = Corners<A>(in, g.x.size, sample[i], first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < g.taps) sink.take(first + i, [&](auto& sum) { corners[i].add_to(sum, sample[i]); });
    }
  }
  sink.finish();
}

template <class A, Taps Mode>
__global__ void __launch_bounds__(kThreads) pull_kernel(const __grid_constant__ Pass p) {
  const Geometry& g = p.geometry;
  const PixelThread<A> t(p, g.in_pixels);
  if (t.image >= p.images) return;
  const int64_t first_pixel = int64_t(t.image) * g.out_pixels;
  const Column<typename A::T> out(p.out, p.width, first_pixel, t.channel);
  const Link* links = p.tables.links + first_pixel * g.samples + t.first_sample;
  // This pixel is corner 0 of `cell`, and corner j of the cell j / 2 rows above and j % 2 columns before it.
  const int row = g.x.size + 1, cell = t.pixel + t.pixel / g.x.size + row + 1;
  const int* heads = p.tables.heads + (int64_t(t.image) * g.cells + cell) * g.samples + t.first_sample;
  const auto head = [&](int j, int tap) {
    return tap < g.taps ? read_global<int>(heads + tap - int64_t(j / 2 * row + j % 2) * g.samples) : -1;
  };
  TapSink<A, Mode> sink{p, {p.in, p.width, int64_t(t.image) * g.in_pixels, t.channel}, t.pixel, t.channel};

  const int node_bytes = g.samples * int(sizeof(Link));
  int upcoming[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) upcoming[j] = head(j, 0);
  for (int tap = 0; tap < g.taps; ++tap) {
    int at[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) at[j] = upcoming[j], upcoming[j] = head(j, tap + 1);
    const char* nodes = reinterpret_cast<const char*>(links + tap);
    sink.take(tap, [&](auto& sum) {
      while ((at[0] & at[1] & at[2] & at[3]) >= 0) {  // until all four are -1
        Link link[4];
        Pack<typename A::T, A::V> value[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (at[j] < 0) continue;
          link[j] = load_record(reinterpret_cast<const Link*>(nodes + int64_t(at[j]) * node_bytes));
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

// Launches pick(access, mode) over `pixels` pixels an image of the rows `written`.
template <class Pick>
void run(Pass& p, const Rows& written, int pixels, Stream stream, Pick pick) {
  with_access(p.dtype, p.wide(), [&](auto access) {
    const auto kernel = p.scale       ? pick(access, std::integral_constant<Taps, Taps::Weighted>{})
                        : written.tap ? pick(access, std::integral_constant<Taps, Taps::Apart>{})
                                      : pick(access, std::integral_constant<Taps, Taps::Summed>{});
    p.lanes = p.channels / decltype(access)::V;
    launch(kernel, blocks_for(int64_t(p.images) * pixels * p.lanes), kThreads, stream, p);
  });
}

}  // namespace

void gather(Pass p, Stream stream) {
  run(p, p.out, p.geometry.out_pixels, stream,
      [](auto access, auto mode) { return &gather_kernel<decltype(access), decltype(mode)::value>; });
}

void pull(Pass p, Stream stream) {
  run(p, p.in, p.geometry.in_pixels, stream,
      [](auto access, auto mode) { return &pull_kernel<decltype(access), decltype(mode)::value>; });
}

}  // namespace crowdops
