// Cuts a problem into passes whose buffer of (pixels, taps, channels) fits the workspace.
#pragma once

#include <algorithm>
#include <vector>

#include "common/types.h"

namespace crowdops {

struct Range {
  int first, count;
};

struct Plan {
  std::vector<Range> batches;  // of images
  std::vector<Range> pieces;   // of channels: whole groups, or part of one

  // `channel_bytes` is the buffer's size for one channel of one image.
  Plan(int images, int channels, int group_channels, int taps, int64_t channel_bytes, int64_t workspace) {
    const int64_t fitting_images = std::min<int64_t>(workspace / (channel_bytes * channels), images);
    cut(batches, 0, images, fitting_images ? ceil_div(images, ceil_div(images, int(fitting_images))) : 1);
    if (fitting_images) {
      pieces.push_back({0, channels});
      return;
    }
    // An image this large makes memory dear: take half the workspace. But each piece rounds the sum once more, so
    // make no more of them than there are taps, which leaves a buffer about the size of the image itself.
    const int step = std::max<int64_t>({workspace / 2 / channel_bytes / 8 * 8, ceil_div(channels, 8 * taps) * 8});
    if (step >= group_channels) {
      cut(pieces, 0, channels, step / group_channels * group_channels);
      return;
    }
    for (int first = 0; first < channels; first += group_channels) cut(pieces, first, first + group_channels, step);
  }

  bool single() const { return batches.size() == 1 && pieces.size() == 1; }

 private:
  static void cut(std::vector<Range>& ranges, int first, int end, int step) {
    for (; first < end; first += step) ranges.push_back({first, std::min(step, end - first)});
  }
};

}  // namespace crowdops
