// Batches of matrices too small to fill a tile, and their gradients. The rows are read where they lie.
#include "pair.cuh"
#include "slopes.cuh"

namespace tenon {

// A team for each pair.
template <class Real>
TENON_DEVICE void small_matrix(const InPlaceParams& f) {
  const PairParams& p = f.pairs;
  for_each_item(p.axes.count * p.sides[0].rows * p.sides[1].rows * f.team_lanes, [&](int64_t item) {
    const uint32_t lane = take(item, f.team_lanes), column = take(item, p.sides[1].rows),
                   row = take(item, p.sides[0].rows);
    const Offsets offsets(p.axes, item);
    const Real distance = between<Real>(p, Row(f.sources[0], offsets.at[0]).after(row),
                                        Row(f.sources[1], offsets.at[1]).after(column), {f.team_lanes});
    if (lane == 0) store_real(p.output, offsets.at[2] + offset_in(p.output, row, column), distance);
  });
}

// A thread for each element of the gradient.
template <Slope kSlope, class Real>
TENON_DEVICE void small_gradient(const SmallGradientParams& f) {
  const GradientParams& p = f.gradient;
  const bool has_distances = kSlope >= Slope::largest || p.metric == METRIC_EUCLIDEAN;
  for_each_item(p.kept.count * p.sides[0].rows * p.result_width, [&](int64_t entry) {
    const uint32_t column = take(entry, p.result_width), row = take(entry, p.sides[0].rows);
    const Real x = Row(f.sources[0], entry).after(row).at<Real>(column);
    const Offsets base(p.kept, entry);
    Real sum = 0;
    for (int64_t summed = 0; summed < p.summed.count; ++summed) {
      const Offsets offsets(p.summed, summed);
      const Row others(f.sources[1], base.at[0] + offsets.at[0]);
      for (uint32_t j = 0; j < p.sides[1].rows; ++j) {
        const auto of_pair = [&](const AnyFloats& t, int array) {
          return static_cast<const Real*>(t.data)[base.at[array] + offsets.at[array] + offset_in(t, row, j)];
        };
        const Real distance = has_distances ? of_pair(p.distances, 1) : 1;
        add_slope<kSlope>(p, sum, weight_of<kSlope>(p, of_pair(p.incoming, 2), distance), distance,
                          x - others.after(j).at<Real>(column));
      }
    }
    store_real(p.result.values, Offsets(p.result.axes, entry).at[0] + offset_in(p.result.values, row, column), sum);
  });
}

}  // namespace tenon

#define TENON_SMALL_GRADIENT(slope, Real)                                       \
  TENON_KERNEL(distance_small_gradient_##slope##_##Real, SmallGradientParams) { \
    tenon::small_gradient<tenon::Slope::slope, Real>(p);                        \
  }
#define TENON_SMALL(Real)                                                                     \
  TENON_KERNEL(distance_small_matrix_##Real, InPlaceParams) { tenon::small_matrix<Real>(p); } \
  TENON_SMALL_GRADIENT(linear, Real)                                                          \
  TENON_SMALL_GRADIENT(sign, Real)                                                            \
  TENON_SMALL_GRADIENT(largest, Real)                                                         \
  TENON_SMALL_GRADIENT(power, Real)
TENON_SMALL(f32)
TENON_SMALL(f64)
