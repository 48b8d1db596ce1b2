// NDloss of one pixel: a sum of squared linear terms, from one table for all three forms.
//
// The loops unroll over a constant table, so each form compiles to its few additions and nothing else.
#pragma once

#include "common/vector.cuh"
#include "nd_loss/nd_loss.h"

namespace crowdops {

using NdOffsets = Floats<kNdOffsets>;  // (dy, dx) of each tap

struct NdTerm {
  int forms;  // bit f: the term belongs to NdForm f
  int axes;   // bit 0: it applies to dy; bit 1: to dx
  int coefficient[kNdTaps];
};

template <NdForm Form>
__device__ __forceinline__ float nd_terms(const NdOffsets& d, NdOffsets& gradient) {
  constexpr int kPrinted = 1, kParallelogram = 2, kCollinear = 4, kBoth = kPrinted | kParallelogram;
  constexpr int kY = 1, kX = 2, kYX = kY | kX, kTerms = 21;
  // clang-format off
  constexpr NdTerm table[kTerms] = {
      {kBoth | kCollinear, kYX, { 0,  0,  0,   0,  1,  0,   0,  0,  0}},
      {kBoth,              kX,  { 0,  0,  0,   1,  0,  1,   0,  0,  0}},
      {kBoth,              kY,  { 0,  0,  0,   1,  0,  0,   0,  0,  0}},
      {kBoth,              kY,  { 0,  0,  0,   0,  0,  1,   0,  0,  0}},
      {kBoth,              kY,  { 0,  1,  0,   0,  0,  0,   0,  1,  0}},
      {kBoth,              kX,  { 0,  1,  0,   0,  0,  0,   0,  0,  0}},
      {kBoth,              kX,  { 0,  0,  0,   0,  0,  0,   0,  1,  0}},
      {kPrinted,           kYX, { 0,  1,  0,   1, -1,  0,   0,  0,  0}},
      {kPrinted,           kYX, { 0,  1,  0,   0, -1,  1,   0,  0,  0}},
      {kPrinted,           kYX, { 0,  0,  0,   1, -1,  0,   0,  1,  0}},
      {kPrinted,           kYX, { 0,  0,  0,   0, -1,  1,   0,  1,  0}},
      {kParallelogram,     kYX, {-1,  1,  0,   1, -1,  0,   0,  0,  0}},
      {kParallelogram,     kYX, { 0,  1, -1,   0, -1,  1,   0,  0,  0}},
      {kParallelogram,     kYX, { 0,  0,  0,   1, -1,  0,  -1,  1,  0}},
      {kParallelogram,     kYX, { 0,  0,  0,   0, -1,  1,   0,  1, -1}},
      {kCollinear,         kYX, { 0,  1,  0,   0, -2,  0,   0,  1,  0}},
      {kCollinear,         kYX, { 0,  0,  0,   1, -2,  1,   0,  0,  0}},
      {kCollinear,         kYX, { 1,  0,  0,  -2,  0,  0,   1,  0,  0}},
      {kCollinear,         kYX, { 1, -2,  1,   0,  0,  0,   0,  0,  0}},
      {kCollinear,         kYX, { 0,  0,  1,   0,  0, -2,   0,  0,  1}},
      {kCollinear,         kYX, { 0,  0,  0,   0,  0,  0,   1, -2,  1}},
  };
  // clang-format on
  float loss = 0.f;
#pragma unroll
  for (int t = 0; t < kTerms; ++t) {
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      if (!(table[t].forms >> int(Form) & 1) || !(table[t].axes >> axis & 1)) continue;
      float term = 0.f;
#pragma unroll
      for (int k = 0; k < kNdTaps; ++k) {
        if (table[t].coefficient[k] != 0) term += table[t].coefficient[k] * d[2 * k + axis];
      }
      loss += term * term;
#pragma unroll
      for (int k = 0; k < kNdTaps; ++k) {
        const int c = table[t].coefficient[k];
        if (c == 1 || c == -1) gradient[2 * k + axis] += 2 * c * term;  // none flows through a doubled tap
      }
    }
  }
  return loss;
}

// The loss; its gradient is added to `gradient`, and costs nothing where the caller drops it.
__device__ __forceinline__ float nd_terms(NdForm form, const NdOffsets& d, NdOffsets& gradient) {
  if (form == NdForm::Printed) return nd_terms<NdForm::Printed>(d, gradient);
  if (form == NdForm::Parallelogram) return nd_terms<NdForm::Parallelogram>(d, gradient);
  return form == NdForm::Collinear ? nd_terms<NdForm::Collinear>(d, gradient) : 0.f;
}

}  // namespace crowdops
