// Turns offsets into samples once, for all channels, and files each sample under the cell that it lands in.
//
// Those lists make Sᵀ a gather, with no floating-point atomics. Integer atomics build them in an order that varies,
// so each is then sorted by output pixel: sums over it repeat bit for bit.
#include "deform_conv2d/sample.cuh"

namespace crowdops {
namespace {

__global__ void __launch_bounds__(kThreads) locate_kernel(const __grid_constant__ Locate p) {
  const Geometry& g = p.geometry;
  const int64_t index = thread_index();
  const int row = index / g.samples, s = index % g.samples, n = row / g.out_pixels, pixel = row % g.out_pixels;
  if (n >= p.images) return;
  const Pending dy(p.offset.array, p.offset.at(n, 2 * s, pixel)), dx(p.offset.array, p.offset.at(n, 2 * s + 1, pixel));
  const float mask = p.mask.array.data ? get(p.mask.array, p.mask.at(n, s, pixel)) : 1.f;
  const auto [sample, cell] = locate_tap(g, pixel, s % g.taps, dy.value(), dx.value(), mask);
  p.tables.samples[index] = sample;
  if (!p.tables.links || cell < 0) return;
  const int next = atomicExch(p.tables.heads + (int64_t(n) * g.cells + cell) * g.samples + s, pixel);
  p.tables.links[index] = {next, sample.fy, sample.fx, sample.mask};
}

struct List {
  Link* links;
  int stride;

  __device__ __forceinline__ int& next(int pixel) const { return links[int64_t(pixel) * stride].next; }

  // Returns the new head. A radix sort, linear in the list's length, for when many samples aim at one cell.
  __device__ int sort_long(int head, int pixels) const {
    constexpr int kBits = 4, kBuckets = 1 << kBits;
#pragma unroll 1
    for (int shift = 0; shift < 32 && (pixels - 1) >> shift; shift += kBits) {
      int first[kBuckets], last[kBuckets];
      for (int b = 0; b < kBuckets; ++b) first[b] = -1;
      for (int at = head; at >= 0; at = next(at)) {
        const int b = at >> shift & (kBuckets - 1);
        (first[b] < 0 ? first[b] : next(last[b])) = at;
        last[b] = at;
      }
      head = -1;
      for (int b = kBuckets - 1; b >= 0; --b) {
        if (first[b] >= 0) next(last[b]) = head, head = first[b];
      }
    }
    return head;
  }
};

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Locate p) {
  const Geometry& g = p.geometry;
  const int64_t index = thread_index(), n = index / g.samples / g.cells;
  if (n >= p.images) return;
  const List list{p.tables.links + n * g.out_pixels * g.samples + index % g.samples, g.samples};
  int& head = p.tables.heads[index];

  // Nearly every list is short enough to sort in registers.
  constexpr int kShort = 8;
  unsigned nodes[kShort];  // as unsigned, the end mark is the largest
  int at = head;
#pragma unroll
  for (int i = 0; i < kShort; ++i) {
    nodes[i] = at;
    if (at >= 0) at = list.next(at);
  }
  if (int(nodes[1]) < 0) return;
  if (at >= 0) {
    head = list.sort_long(head, g.out_pixels);
    return;
  }
  const auto least_from = [&](unsigned bound) {
    unsigned least = ~0u;
#pragma unroll
    for (int i = 0; i < kShort; ++i) least = nodes[i] >= bound ? min(least, nodes[i]) : least;
    return int(least);
  };
  head = least_from(0);
#pragma unroll
  for (int i = 0; i < kShort; ++i) {
    if (int(nodes[i]) >= 0) list.next(nodes[i]) = least_from(nodes[i] + 1);
  }
}

}  // namespace

void locate(const Locate& p, Stream stream) {
  const Geometry& g = p.geometry;
  const int64_t lists = int64_t(p.images) * g.cells * g.samples;
  if (p.tables.links) fill_bytes(p.tables.heads, 0xff, lists * sizeof(int), stream);
  launch(locate_kernel, blocks_for(int64_t(p.images) * g.out_pixels * g.samples), kThreads, stream, p);
  if (p.tables.links) launch(sort_kernel, blocks_for(lists), kThreads, stream, p);
}

}  // namespace crowdops
