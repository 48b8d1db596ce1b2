// Tiles the norms of one launch, gives them their scratch memory, and runs them.
#pragma once

#include "common/tensor.h"
#include "norm_act/norm_act.h"

namespace crowdops {

inline Shape pooled(Shape s) { return {s.images, s.channels, (s.height + 1) / 2, (s.width + 1) / 2}; }

// Makes `job` use the batch's own statistics, which lie from column `first` on in a (3, pitch) array.
inline void use_batch_statistics(NormJob& job, float* statistics, int pitch, int first = 0) {
  require(job.shape.images * job.shape.pixels() > 1, "a BatchNorm in training", "see more than one value a channel");
  job.statistics = statistics + first, job.statistics_pitch = pitch;
  job.norm.mean = {job.statistics}, job.norm.variance = {job.statistics + pitch};
}

// The jobs share their dtype, their layout, and whether they are frozen.
class Norms {
 public:
  Norms(Call& call, Format format, std::initializer_list<NormJob> jobs, bool pool = false)
      : call_(call), format_(format), pool_(pool) {
    for (const NormJob& job : jobs) jobs_.add(job);
  }

  // Does nothing to frozen norms.
  Norms& measure() {
    if (jobs_.job[0].statistics) norm_statistics(jobs_, prepare(false, true), call_.stream());
    return *this;
  }

  void apply() { norm_apply(jobs_, prepare(pool_, false), pool_, call_.stream()); }
  void backward() { norm_backward(jobs_, prepare(pool_, true), pool_, call_.stream()); }

 private:
  Format prepare(bool pool, bool sums) {
    Format format = format_;
    format.wide = format.last || !pool;
    for (const NormJob& job : jobs_)
      format.fit(job.shape, {job.x, job.residual, job.y, job.grad, job.grad_x, job.gate});
    int64_t floats = 0;
    for (int i = 0; i < jobs_.count; ++i) {
      NormJob& job = jobs_.job[i];
      job.tiling = format.tile(pool ? pooled(job.shape) : job.shape);
      job.pooled_width = pooled(job.shape).width;
      floats += 2 * int64_t(job.shape.channels) * (job.tiling.parts() + 1);
    }
    float* next = sums ? call_.scratch<float>(floats) : nullptr;
    for (int i = 0; sums && i < jobs_.count; ++i) {
      NormJob& job = jobs_.job[i];
      job.totals = next, job.partial = next + 2 * job.shape.channels;
      next = job.partial + 2 * int64_t(job.shape.channels) * job.tiling.parts();
    }
    return format;
  }

  Call& call_;
  Format format_;
  bool pool_;
  NormJobs jobs_;
};

}  // namespace crowdops
