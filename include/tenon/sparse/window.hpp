// The settings of sparse layers, which do not depend on the tensor type.
#pragma once

#include <tenon/sparse.h>

#include <algorithm>
#include <tenon/tensor.hpp>
#include <tuple>

namespace tenon::sparse {

// How a layer's output sites follow from its input's.
enum class Kind : int32_t {
  submanifold = TENON_SPARSE_SUBMANIFOLD,
  regular = TENON_SPARSE_REGULAR,
  transposed = TENON_SPARSE_TRANSPOSED,
  inverse = TENON_SPARSE_INVERSE,
};

// How pooling and voxelisation combine values.
enum class Reduction : int32_t {
  sum = TENON_SPARSE_REDUCE_SUM,
  mean = TENON_SPARSE_REDUCE_MEAN,
  max = TENON_SPARSE_REDUCE_MAX
};

// A layer's geometry; see tenon_sparse_window. `kernel` has a size for each axis. The others may have one for all.
struct Window {
  Kind kind;
  Shape kernel, stride{1}, padding{0}, dilation{1}, output_padding{0};

  static Window submanifold(Shape kernel, Shape dilation = {1}) {
    return {Kind::submanifold, std::move(kernel), {1}, {0}, std::move(dilation)};
  }

  static Window regular(Shape kernel, Shape stride, Shape padding = {0}, Shape dilation = {1}) {
    return {Kind::regular, std::move(kernel), std::move(stride), std::move(padding), std::move(dilation)};
  }

  static Window transposed(Shape kernel, Shape stride, Shape padding = {0}, Shape dilation = {1},
                           Shape output_padding = {0}) {
    return {Kind::transposed,   std::move(kernel),   std::move(stride),
            std::move(padding), std::move(dilation), std::move(output_padding)};
  }

  // The layer that joins the same sites through the same taps, the other way. Call it with `onto`.
  Window inverse() const {
    if (kind != Kind::submanifold)
      return {kind == Kind::regular ? Kind::inverse : Kind::regular, kernel, stride, padding, dilation};
    Shape centring = kernel;
    for (size_t axis = 0; axis < kernel.size() && !dilation.empty(); ++axis)
      centring[axis] = kernel[axis] / 2 * dilation[axis % dilation.size()];
    return {Kind::inverse, kernel, {1}, centring, dilation};
  }

  friend bool operator==(const Window& a, const Window& b) {
    const auto fields = [](const Window& w) {
      return std::tie(w.kind, w.kernel, w.stride, w.padding, w.dilation, w.output_padding);
    };
    return fields(a) == fields(b);
  }
};

// How a convolution's weight is stored.
enum class WeightLayout {
  // [Co, kernel..., C / groups].
  output_first,
  // spconv 2.2 and later: the same, except that an ungrouped one-tap layer of stride 1 holds a row-major [C, Co]
  // matrix.
  spconv2,
  // spconv 1.x and mmcv: [kernel..., C / groups, Co].
  spconv1,
  // ocnn's convolutions: [taps, C / groups, Co].
  ocnn,
  // ocnn's deconvolutions: [taps, Co, C / groups].
  ocnn_transposed,
};

// See tenon_sparse_voxelize_args. Positions are (x, y, z), and `voxel_size` gives the number of dimensions.
struct VoxelOptions {
  std::vector<double> voxel_size;
  // None means an unbounded grid.
  std::vector<double> range_min{}, range_max{};
  // With a limit, voxelisation is hard. With 0 it is dynamic.
  int64_t max_points = 0;
  // For each sample; 0 means no limit.
  int64_t max_voxels = 0;
  Reduction reduction = Reduction::mean;
  DType feature_dtype = DType::float32;
  // Replaces the grid's own (z, y, x) shape in the result, as detectors do to make it one cell taller.
  Shape spatial_shape{};
  // Also return each voxel's points and their number; each point's voxel.
  bool with_points = false, with_point_voxels = false;
  // Cells along (x, y, z). With them, a point is kept if its cell is in the grid, which is spconv's rule.
  Shape grid_size{};
};

// An octree's depths and batch.
struct OctreeOptions {
  int64_t depth;
  // Depths up to this one store every cell.
  int64_t full_depth = 2;
  int64_t batch_size = 1;
};

// How features are read between the centres of cells.
enum class Interpolation : int32_t {
  nearest = TENON_SPARSE_INTERPOLATE_NEAREST,
  linear = TENON_SPARSE_INTERPOLATE_LINEAR
};

// A point's position in cells is (point - origin) * scale, with its axes in the order of the coordinates.
struct Sampling {
  Interpolation method = Interpolation::linear;
  double origin = 0, scale = 1;
};

// How many rows each call that makes sites may produce, in the order of those calls within a frame.
struct Capacities {
  // The most seen in calibration. They may also be set by hand.
  std::vector<int64_t> counts{};
  double margin = 1.25;
};

}  // namespace tenon::sparse
