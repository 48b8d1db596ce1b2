// Copies that change the order of elements.
#pragma once

#include "common/divisor.h"

namespace crowdops {

// A convolution's weights as (outputs, inputs, taps), in any order and dtype.
struct Filters {
  Any array;
  int64_t output, input, tap;  // strides
};

// to = the sum of `terms` arrays like `from`, which lie `term` apart. With no terms it writes zeros.
struct FilterCopy {
  int outputs;
  Divisor inputs;
  int taps;
  Filters from, to;
  int terms = 1;
  int64_t term = 0;
};
using FilterCopies = Jobs<FilterCopy, 10>;
void copy_filters(const FilterCopies& copies, Stream stream);

// (batch, rows, columns) to (batch, columns, rows): between NCHW and channels_last.
struct Transpose {
  const void* from;
  void* to;
  int batch, rows, columns;
};
void transpose(const Transpose& params, DType dtype, Stream stream);

}  // namespace crowdops
