// All of an operator's weights are cast and arranged by one launch, and maps change layout through a tile in
// shared memory, so that both the reads and the writes are coalesced.
#include "common/copy.h"
#include "common/sweep.cuh"

namespace crowdops {
namespace {

// A thread takes all taps of one (output, input) pair, which are neighbours on the NCHW side.
__global__ void __launch_bounds__(kThreads) copy_filters_kernel(const __grid_constant__ FilterCopies copies) {
  const FilterCopy& c = copies.job[blockIdx.y];
  const int64_t output = thread_index() / c.inputs, input = thread_index() % c.inputs;
  if (output >= c.outputs) return;
  const int64_t from = output * c.from.output + input * c.from.input, to = output * c.to.output + input * c.to.input;
  constexpr int kBatch = 9;
  for (int first = 0; first < c.taps; first += kBatch) {
    Floats<kBatch> sums = {};
    with_elements(c.from.array, [&](const auto* elements) {
      for (int term = 0; term < c.terms; ++term) {
        const auto* row = elements + (from + term * c.term + first * c.from.tap);
        sums.add(1.f, make_floats<kBatch>([&](int i) { return first + i < c.taps ? get(row, i * c.from.tap) : 0.f; }));
      }
    });
    with_elements(c.to.array, [&](auto* elements) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < c.taps) put(elements, to + (first + i) * c.to.tap, sums[i]);
      }
    });
  }
}

constexpr int kTile = 64;

template <class Bits>
struct Tile {
  Bits at[kTile][kTile + 4 / sizeof(Bits)];  // an odd number of banks to a row
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const Transpose p) {
  auto& tile = shared<Tile<Bits>>();
  const unsigned across = ceil_div(p.columns, kTile), down = ceil_div(p.rows, kTile);
  const int left = blockIdx.x % across * kTile, top = blockIdx.x / across % down * kTile;
  const int64_t image = int64_t(blockIdx.x / across / down) * p.rows * p.columns;
  const int x = threadIdx.x % kTile;
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kTile) {
    const int y = i + threadIdx.x / kTile;
    const Bits* from = static_cast<const Bits*>(p.from) + image + int64_t(top + y) * p.columns + left + x;
    tile.at[y][x] = top + y < p.rows && left + x < p.columns ? read_global<Bits>(from) : Bits{};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kTile) {
    const int y = i + threadIdx.x / kTile;
    if (left + y < p.columns && top + x < p.rows) {
      static_cast<Bits*>(p.to)[image + int64_t(left + y) * p.rows + top + x] = tile.at[x][y];
    }
  }
}

}  // namespace

void copy_filters(const FilterCopies& copies, Stream stream) {
  if (copies.count == 0) return;
  const dim3 grid = grid_for(copies, [](const FilterCopy& c) { return blocks_for(int64_t(c.outputs) * c.inputs); });
  launch(copy_filters_kernel, grid, kThreads, stream, copies);
}

void transpose(const Transpose& p, DType dtype, Stream stream) {
  const int64_t tiles = int64_t(p.batch) * ceil_div(p.rows, kTile) * ceil_div(p.columns, kTile);
  const auto kernel = size_of(dtype) == 4 ? transpose_kernel<uint32_t> : transpose_kernel<uint16_t>;
  launch(kernel, blocks_for(tiles * kThreads), kThreads, stream, p);
}

}  // namespace crowdops
