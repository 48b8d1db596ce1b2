// Density maps as a gather: a block owns a tile of cells, and adds the heads that reach it, in their order.
//
// A Gaussian is a product of two shares, one for each axis, so a head costs a tile 64 shares and then one
// multiply-add a cell. The shares are differences of erf, whose sum over an axis telescopes to exactly 1.
#include <algorithm>

#include "common/reduce.cuh"
#include "density_map/density_map.h"

namespace crowdops {
namespace {

// As in crowdops/reference/density_map.py.
constexpr float kReach = 4.f, kSpread = 0.3f, kLoneSigma = 15.f;
constexpr int kNeighbours = 3;

struct Nearest {
  float squared[kNeighbours] = {INFINITY, INFINITY, INFINITY};

  __device__ __forceinline__ void offer(float value) {
#pragma unroll
    for (int i = 0; i < kNeighbours; ++i) {
      const float kept = fminf(squared[i], value);
      value = fmaxf(squared[i], value), squared[i] = kept;
    }
  }
};

// A warp takes one head, and looks at all others of its image.
__global__ void __launch_bounds__(kThreads) sigma_kernel(const __grid_constant__ AdaptiveSigma p) {
  const int first = p.crowds.first[blockIdx.y], end = p.crowds.first[blockIdx.y + 1];
  const int64_t head = first + thread_index() / kWarp;
  if (head >= end) return;
  const auto own = load<2>(p.crowds.points + 2 * head).floats();
  Nearest nearest;
  const auto fetch = [&](int other) { return load<2>(p.crowds.points + 2 * int64_t(other)); };
  pipeline<8, int>(first + threadIdx.x % kWarp, end, kWarp, fetch, [&](int other, const auto& pack) {
    const float dx = pack.floats()[0] - own[0], dy = pack.floats()[1] - own[1], squared = dx * dx + dy * dy;
    if (other != head && squared < nearest.squared[kNeighbours - 1]) nearest.offer(squared);
  });
  for (int bit = 1; bit < kWarp; bit *= 2) {
    const auto theirs =
        make_floats<kNeighbours>([&](int i) { return __shfl_xor_sync(kAllLanes, nearest.squared[i], bit); });
#pragma unroll
    for (int i = 0; i < kNeighbours; ++i) nearest.offer(theirs[i]);
  }
  if (threadIdx.x % kWarp > 0) return;
  const int found = min(end - first - 1, kNeighbours);
  const float distance =
      make_floats<kNeighbours>([&](int i) { return i < found ? sqrtf(nearest.squared[i]) : 0.f; }).sum();
  p.sigma[head] = fminf(fmaxf(found ? kSpread * distance / found : kLoneSigma, p.low), p.high);
}

constexpr int kTile = kWarp, kRows = kTile * kTile / kThreads, kBatch = 32;

struct Head {
  float centre[2], sigma;  // x and y, moved onto the image
};

struct Gathered {
  Head heads[kThreads];
  int warp_counts[kThreads / kWarp];
  Floats<kTile> shares[kBatch][2];
};

// The part of a head that falls between two edges of an axis of `size` pixels.
__device__ __forceinline__ float share(float centre, float sigma, int64_t low, int64_t high, int size) {
  const auto mass_before = [&](int64_t edge) {
    const float z = (int(edge < size ? edge : size) - centre) / sigma;
    return erff(fminf(fmaxf(z, -kReach), kReach) * 0.70710678f);
  };
  return (mass_before(high) - mass_before(low)) / (mass_before(size) - mass_before(0));
}

__global__ void __launch_bounds__(kThreads) density_kernel(const __grid_constant__ DensityMap p) {
  auto& gathered = shared<Gathered>();
  const int rows = ceil_div(p.height, p.stride), columns = ceil_div(p.width, p.stride),
            across = ceil_div(columns, kTile);
  const int left = blockIdx.x % across * kTile, top = blockIdx.x / across * kTile;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t stride = p.stride, end = p.crowds.first[blockIdx.y + 1];
  Floats<kRows> sum = {};
  for (int64_t first = p.crowds.first[blockIdx.y]; first < end; first += kThreads) {
    // Each thread tests one head, and those that reach the tile move together.
    Head head = {};
    bool reaches = false;
    if (first + threadIdx.x < end) {
      const auto point = load<2>(p.crowds.points + 2 * (first + threadIdx.x)).floats();
      head = {{fminf(fmaxf(point[0], 0.f), p.width), fminf(fmaxf(point[1], 0.f), p.height)},
              get(p.sigma, first + threadIdx.x)};
      const auto within = [&](float centre, int cell) {
        return centre + kReach * head.sigma >= cell * stride && centre - kReach * head.sigma <= (cell + kTile) * stride;
      };
      const bool valid = head.sigma > 0.f && head.sigma < INFINITY && !isnan(point[0]) && !isnan(point[1]);
      if (!valid) head.sigma = NAN;
      reaches = !valid || (within(head.centre[0], left) && within(head.centre[1], top));
    }
    const unsigned votes = __ballot_sync(kAllLanes, reaches);
    if (lane == 0) gathered.warp_counts[warp] = __popc(votes);
    __syncthreads();
    int count = 0, place = __popc(votes & ((1u << lane) - 1));
#pragma unroll
    for (int w = 0; w < kThreads / kWarp; ++w) {
      count += gathered.warp_counts[w];
      if (w < warp) place += gathered.warp_counts[w];
    }
    if (reaches) gathered.heads[place] = head;
    __syncthreads();

    for (int done = 0; done < count; done += kBatch) {
      const int batch = min(count - done, kBatch);
      for (int item = warp; item < 2 * batch; item += kThreads / kWarp) {
        const Head& next = gathered.heads[done + item / 2];
        const int axis = item % 2, cell = (axis ? top : left) + lane;
        const float part =
            share(next.centre[axis], next.sigma, cell * stride, (cell + 1) * stride, axis ? p.height : p.width);
        gathered.shares[item / 2][axis][lane] = isnan(next.sigma) ? NAN : part;
      }
      __syncthreads();
      for (int h = 0; h < batch; ++h) {
        sum.add(gathered.shares[h][0][lane],
                make_floats<kRows>([&](int i) { return gathered.shares[h][1][warp * kRows + i]; }));
      }
      __syncthreads();
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int y = top + warp * kRows + i, x = left + lane;
    if (y < rows && x < columns) p.density[(int64_t(blockIdx.y) * rows + y) * columns + x] = sum[i];
  }
}

}  // namespace

void adaptive_sigma(const AdaptiveSigma& p, Stream stream) {
  int64_t most = 1;
  for (int i = 0; i < p.crowds.images; ++i) most = std::max<int64_t>(most, p.crowds.first[i + 1] - p.crowds.first[i]);
  launch(sigma_kernel, dim3(blocks_for(most * kWarp), p.crowds.images), kThreads, stream, p);
}

void density_map(const DensityMap& p, Stream stream) {
  const int64_t tiles =
      int64_t(ceil_div(ceil_div(p.height, p.stride), kTile)) * ceil_div(ceil_div(p.width, p.stride), kTile);
  launch(density_kernel, dim3(blocks_for(tiles * kThreads), p.crowds.images), kThreads, stream, p);
}

}  // namespace crowdops
