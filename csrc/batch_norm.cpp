// Batch norm and an optional ReLU in one, on [rows, channels]. The reference is
// torch.nn.BatchNorm2d.
#include <cmath>

#include "runtime.h"

namespace {

constexpr Index RUN_ELEMENTS = 2048;

struct Rows {
  Index rows, channels;
  Index vectors = ceil_div(channels, LANES), run = std::max<Index>(RUN_ELEMENTS / channels, 8),
        runs = ceil_div(rows, run);
  Index parts = std::min(runs, 8 * thread_count());

  // Calls visit(part, channel, begin, end) for runs of rows that fit the cache, and each vector of
  // channels.
  template <class Visit>
  void for_each_run(Visit visit) const {
    parallel(parts, [&](Index part, Scratch&) {
      Share share(runs, parts, part);
      for (Index begin = share.begin * run; begin < share.end * run; begin += run)
        for (Index c = 0; c < channels; c += LANES)
          visit(part, c, begin, std::min(begin + run, rows));
    });
  }

  // Two sums for each channel, as [2][channels]: in float32 within a run, and in double beyond.
  template <class Sum>
  double* sum_pairs(Scratch& scratch, Sum sum) const {
    Index padded = vectors * LANES;
    double* totals = scratch.zeros<double>((parts + 1) * 2 * padded);
    for_each_run([&](Index part, Index c, Index begin, Index end) {
      auto [a, b] = sum(c, begin, end);
      double* to = totals + (part + 1) * 2 * padded + c;
      for (Index lane = 0; lane < LANES; lane++) to[lane] += a[lane], to[padded + lane] += b[lane];
    });
    for (Index part = 1; part <= parts; part++)
      for (Index c = 0; c < 2 * channels; c++)
        totals[c] += totals[(part * 2 + c / channels) * padded + c % channels];
    return totals;
  }
};

// A run is read one vector of channels at a time, so the next one is fetched meanwhile.
template <class T>
INLINE Vec load_in_run(const T* from, Index count) {
  prefetch(from + RUN_ELEMENTS);
  return load(from, count);
}

struct Pair {
  Vec a{}, b{};
};

struct Norm {
  Vec mean, inverse_std, gain, shift;
  INLINE Norm(const float* statistics, const float* weight, const float* bias, Index channels,
              Index c, float epsilon)
      : mean(load(statistics + c, channels - c)),
        inverse_std(1.f / sqrt(load(statistics + channels + c, channels - c) + epsilon)),
        gain(load(weight + c, channels - c) * inverse_std),
        shift(load(bias + c, channels - c)) {}
  INLINE Vec operator()(Vec x) const { return (x - mean) * gain + shift; }
  INLINE Vec through_relu(Vec x, Vec grad, bool has_relu) const {
    return has_relu ? select((Bits)((*this)(x) <= 0.f), Vec{}, grad) : grad;
  }
};

template <class T>
void measure(Rows r, const T* x, float* statistics) {
  Scratch scratch;
  // Sums are taken about a rough mean, so that a large mean does not cancel the variance's digits.
  Vec* centres = scratch.zeros<Vec>(r.vectors);
  Index probes = std::min<Index>(r.rows, 61);
  for (Index probe = 0; probe < probes; probe++)
    for (Index c = 0; c < r.channels; c += LANES)
      centres[c / LANES] +=
          load(x + probe * r.rows / probes * r.channels + c, r.channels - c) / float(probes);
  double* sums = r.sum_pairs(scratch, [=](Index c, Index begin, Index end) {
    Pair sum;
    for (Index row = begin; row < end; row++) {
      Vec value = load_in_run(x + row * r.channels + c, r.channels - c) - centres[c / LANES];
      sum.a += value, sum.b += value * value;
    }
    return sum;
  });
  for (Index c = 0; c < r.channels; c++) {
    double offset = sums[c] / r.rows;
    statistics[c] = ((float*)centres)[c] + offset;
    statistics[r.channels + c] = std::max(sums[r.channels + c] / r.rows - offset * offset, 0.0);
  }
}

}  // namespace

// statistics [2, channels] is the mean and the biased variance: written in training, else read.
EXPORT int batch_norm_forward(const void* input, const float* weight, const float* bias,
                              float* statistics, void* output, Index rows, Index channels,
                              double epsilon, Index training, Index has_relu, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    const T* x = (const T*)input;
    Rows r{rows, channels};
    if (training) measure(r, x, statistics);
    r.for_each_run([=](Index, Index c, Index begin, Index end) {
      Norm norm(statistics, weight, bias, channels, c, epsilon);
      for (Index at = begin * channels + c; at < end * channels; at += channels) {
        Vec y = norm(load_in_run(x + at, channels - c));
        store((T*)output + at, has_relu ? relu(y) : y, channels - c);
      }
    });
  });
}

EXPORT int batch_norm_backward(const void* input, const float* weight, const float* bias,
                               const float* statistics, const void* grad_output, void* grad_input,
                               float* grad_weight, float* grad_bias, Index rows, Index channels,
                               double epsilon, Index training, Index has_relu, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    const T *x = (const T*)input, *grad_y = (const T*)grad_output;
    Rows r{rows, channels};
    Scratch scratch;
    double* sums = r.sum_pairs(scratch, [=](Index c, Index begin, Index end) {
      Norm norm(statistics, weight, bias, channels, c, epsilon);
      Pair sum;
      for (Index at = begin * channels + c; at < end * channels; at += channels) {
        Vec value = load_in_run(x + at, channels - c),
            grad = norm.through_relu(value, load_in_run(grad_y + at, channels - c), has_relu);
        sum.a += grad, sum.b += grad * (value - norm.mean);
      }
      return Pair{sum.a, sum.b * norm.inverse_std};
    });
    std::copy_n(sums, channels, grad_bias);
    std::copy_n(sums + channels, channels, grad_weight);
    r.for_each_run([=](Index, Index c, Index begin, Index end) {
      Norm norm(statistics, weight, bias, channels, c, epsilon);
      // In training every value also acts through the batch's mean and variance.
      Vec through_mean = training ? load(grad_bias + c, channels - c) / float(rows) : Vec{};
      Vec through_variance =
          training ? load(grad_weight + c, channels - c) * norm.inverse_std / float(rows) : Vec{};
      for (Index at = begin * channels + c; at < end * channels; at += channels) {
        Vec value = load_in_run(x + at, channels - c),
            grad = norm.through_relu(value, load_in_run(grad_y + at, channels - c), has_relu);
        store((T*)grad_input + at,
              norm.gain * (grad - through_mean - (value - norm.mean) * through_variance),
              channels - c);
      }
    });
  });
}
