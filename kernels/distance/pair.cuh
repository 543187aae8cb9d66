// The distance of one pair of rows, read where they lie.
#pragma once

#include "batch.cuh"

namespace tenon {

struct Row {
  const AnyFloats* values;
  int64_t start;

  TENON_DEVICE Row(const Matrices& source, int64_t entry)
      : values(&source.values), start(Offsets(source.axes, entry).at[0]) {}

  TENON_DEVICE Row after(uint32_t rows) const {
    Row later = *this;
    return later.start += rows * values->strides[0], later;
  }

  template <class Real>
  TENON_DEVICE Real at(uint32_t column) const {
    return load_real<Real>(*values, start + column * values->strides[1]);
  }
};

// Adjacent lanes that share the columns of one pair. Their number is a power of two.
struct Team {
  uint32_t lanes = 1;

  // Joins `term(column)` over the columns, starting from 0. Every lane gets the same bits.
  template <class Real, class Term, class Join>
  TENON_DEVICE Real fold(uint32_t width, Term term, Join join) const {
    const uint32_t own = threadIdx.x & (lanes - 1), mask = kAllLanes >> (32 - lanes) << (threadIdx.x % 32 - own);
    Real total = 0;
    for (uint32_t column = own; column < width; column += lanes) total = term(total, column);
    for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
      total = join(total, __shfl_xor_sync(mask, total, distance));
    return total;
  }

  template <class Real, class Term>
  TENON_DEVICE Real sum(uint32_t width, Term term) const {
    return fold<Real>(
        width, [&](Real total, uint32_t c) { return total + term(c); }, [](Real a, Real b) { return a + b; });
  }

  template <class Real, class Term>
  TENON_DEVICE Real largest(uint32_t width, Term term) const {
    const auto join = [](Real a, Real b) { return larger(a, b); };
    return fold<Real>(width, [&](Real top, uint32_t c) { return larger(top, fabs(term(c))); }, join);
  }
};

// A smaller sum of squares may have lost terms to underflow, and a larger one may have overflowed.
template <class Real>
constexpr Real kLeastSafeSum = sizeof(Real) == 4 ? 1e-25 : 1e-280;
template <class Real>
constexpr Real kLargestSum = sizeof(Real) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

template <class Real>
TENON_DEVICE bool is_doubtful(Real sum) {
  return !(sum > kLeastSafeSum<Real> && sum <= kLargestSum<Real>);
}

// Scaling by the largest value keeps the squares in range.
template <class Value>
TENON_DEVICE double length_of(Team team, uint32_t width, Value value) {
  const double top = team.largest<double>(width, value);
  if (top == 0 || !isfinite(top)) return top;
  return top * sqrt(team.sum<double>(width, [&](uint32_t c) { return value(c) / top * (value(c) / top); }));
}

// Any metric of floats and any values, in float64.
TENON_OUT_OF_LINE double carefully_between(const PairParams& p, Row a, Row b, Team team) {
  const uint32_t width = p.sides[0].width;
  const auto difference = [&](uint32_t c) { return a.at<double>(c) - b.at<double>(c); };
  if (p.metric == METRIC_COSINE) {
    const auto divisor = [&](const Row& row) {
      const double length = length_of(team, width, [&](uint32_t c) { return row.at<double>(c); });
      return length == 0 ? 1 : length;
    };
    const double x = divisor(a), y = divisor(b);
    return cosine_distance(
        team.sum<double>(width, [&](uint32_t c) { return a.at<double>(c) / x * (b.at<double>(c) / y); }));
  }
  if (p.metric == METRIC_EUCLIDEAN || p.metric == METRIC_SQUARED) {
    const double length = length_of(team, width, difference);
    return p.metric == METRIC_SQUARED ? length * length : length;
  }
  if (p.metric != METRIC_POWER) {
    return team.sum<double>(width, [&](uint32_t c) {
      const double t = fabs(difference(c));
      return p.metric == METRIC_NON_ZERO && t > 0 ? 1 : t;
    });
  }
  const double top = team.largest<double>(width, difference), scale = p.p > 1 ? top : 1;
  if (top == 0 || !isfinite(top)) return top;
  return scale *
         pow(team.sum<double>(width, [&](uint32_t c) { return pow(fabs(difference(c)) / scale, p.p); }), 1 / p.p);
}

template <class Real>
TENON_DEVICE Real between(const PairParams& p, Row a, Row b, Team team = {}) {
  const uint32_t width = p.sides[0].width;
  const auto difference = [&](uint32_t c) { return a.at<Real>(c) - b.at<Real>(c); };
  const auto canonical_nan = [](Real distance) { return distance == distance ? distance : canonical<Real>(NAN); };
  const bool is_short = sizeof(Real) == 8 || width <= MAX_PLAIN_TERMS * team.lanes;
  if (p.metric == METRIC_HAMMING)
    return team.sum<int>(width, [&](uint32_t c) { return __popc(int(a.at<float>(c)) ^ int(b.at<float>(c))); });
  if (p.metric == METRIC_CHEBYSHEV) return canonical_nan(team.largest<Real>(width, difference));
  if (p.metric == METRIC_MANHATTAN && is_short)
    return canonical_nan(team.sum<Real>(width, [&](uint32_t c) { return fabs(difference(c)); }));
  if ((p.metric == METRIC_EUCLIDEAN || p.metric == METRIC_SQUARED) && is_short) {
    const auto add_square = [&](Real total, uint32_t c) { return fma(difference(c), difference(c), total); };
    const Real sum = team.fold<Real>(width, add_square, [](Real x, Real y) { return x + y; });
    if (!is_doubtful(sum)) return p.metric == METRIC_EUCLIDEAN ? sqrt(sum) : sum;
    // Equal rows are common, and float64 is slow on most cards.
    if (sum == 0 && team.largest<Real>(width, difference) == 0) return 0;
  }
  return canonical<Real>(carefully_between(p, a, b, team));
}

}  // namespace tenon
