// An int that a kernel can divide by with a multiplication and a shift, in 3 instructions instead of some 25.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace crowdops {

// Made on the host from a positive int, and usable as one. Dividends must not be negative.
class Divisor {
 public:
  Divisor() = default;

  Divisor(int value) : value_(value), shift_(0) {
    while ((int64_t(1) << shift_) < value) ++shift_;
    magic_ = (((uint64_t(1) << shift_) - value) << 32) / value + 1;
  }

  CROWDOPS_HOST_DEVICE operator int() const { return value_; }

  // Dividends of 32 bits must be below 2^31.
  template <class Int, class = std::enable_if_t<std::is_integral_v<Int>>>
  friend CROWDOPS_HOST_DEVICE Int operator/(Int n, const Divisor& d) {
    if constexpr (sizeof(Int) > 4) {
      if (n >> 31) return n / d.value_;
    }
    return (uint32_t(uint64_t(uint32_t(n)) * d.magic_ >> 32) + uint32_t(n)) >> d.shift_;
  }

  template <class Int, class = std::enable_if_t<std::is_integral_v<Int>>>
  friend CROWDOPS_HOST_DEVICE int operator%(Int n, const Divisor& d) {
    return int(n - n / d * d.value_);
  }

 private:
  int value_;
  uint32_t magic_, shift_;
};

}  // namespace crowdops
