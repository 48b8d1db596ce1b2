#pragma once

#include "norm_act/norm_act.h"
#include "strip_pool/strip_pool.h"

namespace crowdops {

struct Term {
  Map map;
  Binning down, across;
  Norm norm;  // of a Tent
};

// out = the full-size term, if there is one, plus the two small ones brought to its size; in channels_last.
// With a Tent each term is normed and the sum goes through a ReLU. With a Box it is the backward of two poolings.
struct ExpandJob {
  Tiling tiling;
  Term full, small[2];
  Map out;
};
using ExpandJobs = Jobs<ExpandJob, 2>;
void expand(const ExpandJobs& jobs, Filter filter, Format format, Stream stream);

// grad_x += grad where y > 0
struct ShortcutBackward {
  Tiling tiling;
  Map grad, y, grad_x;
};
void shortcut_backward(const ShortcutBackward& params, Format format, Stream stream);

}  // namespace crowdops
