// The sparse operators as the dispatcher takes them, for TorchScript. Each has exact sizes.
//
// Sites are (coordinates, batch_size, spatial_shape). A window is its kind and then its kernel, stride, padding,
// dilation and output padding, axis by axis. A map is its memory and its descriptor.
#pragma once

#include <tenon/torch/sparse.hpp>

namespace tenon::ops::detail {

struct SparseOps {
  using B = SparseBackend;
  using Tensor = at::Tensor;

  static sparse::Window window_of(Ints flat) {
    TENON_REQUIRE(flat.size() % 5 == 1 && flat.size() > 1, "window is ", flat,
                  "; it must be a kind and five values for each axis");
    const auto part = [&, axes = flat.size() / 5](size_t index) { return flat.slice(1 + index * axes, axes).vec(); };
    return {static_cast<sparse::Kind>(flat[0]), part(0), part(1), part(2), part(3), part(4)};
  }

  static sparse::Reduction reduction_named(c10::string_view name) {
    TENON_REQUIRE(name == "sum" || name == "mean" || name == "max", "reduction is '", name,
                  "'; it must be sum, mean or max");
    return name == "sum" ? sparse::Reduction::sum : name == "mean" ? sparse::Reduction::mean : sparse::Reduction::max;
  }

  using SiteSet = tenon::sparse::detail::SiteSet<B>;

  static std::tuple<Tensor, Shape> find_sites(const Tensor& coordinates, int64_t batch_size, Ints shape, Ints window) {
    const auto found = SiteSet(B::Frame(coordinates.device()), B::Sites(coordinates, batch_size, shape.vec()))
                           .through(window_of(window), nullptr, nullptr);
    return {found->sites().coordinates.clone(), found->sites().spatial_shape};
  }

  static std::tuple<Tensor, Shape> map(const Tensor& coordinates, int64_t batch_size, Ints shape, Ints window,
                                       const Optional& output_coordinates, Ints output_shape, bool check, bool) {
    const B::Frame frame(coordinates.device());
    const uint64_t flags = check ? 0 : TENON_SPARSE_SOUND;
    SiteSet output(frame, B::Sites(or_absent(output_coordinates), batch_size, output_shape.vec()), flags);
    Map built;
    SiteSet(frame, B::Sites(coordinates, batch_size, shape.vec()), flags)
        .through(window_of(window), output_coordinates ? &output : nullptr, &built);
    return {built.memory, descriptor_of(built)};
  }

  static Tensor conv(const Tensor& features, const Tensor& weight, const Tensor& memory, Ints descriptor,
                     const Optional& bias, const Optional& residual) {
    return B::convolve(features.device(), map_of(memory, descriptor), features, weight,
                       {{}, or_absent(bias), or_absent(residual)});
  }

  static Tensor pool(const Tensor& features, const Tensor& memory, Ints descriptor, c10::string_view reduction,
                     c10::string_view activation) {
    return B::pool(features.device(), map_of(memory, descriptor), features, reduction_named(reduction),
                   activation_named(activation));
  }

  static std::tuple<Tensor, Tensor> max_pool(const Tensor& features, const Tensor& memory, Ints descriptor) {
    return B::pool_with_winners(features.device(), map_of(memory, descriptor), features);
  }

  static Tensor unpool(const Tensor& features, const Tensor& winners, const Tensor& memory, Ints descriptor) {
    return B::unpool(features.device(), map_of(memory, descriptor), features, winners);
  }

  static Tensor neighbors(const Tensor& memory, Ints descriptor, int64_t taps) {
    return tenon::sparse::detail::neighbors_in(Backend(memory.device()), map_for(memory, memory, descriptor), taps);
  }

  static Tensor interpolate(const Tensor& features, const Tensor& coordinates, int64_t batch_size, Ints shape,
                            const Tensor& points, const Optional& batch_indices, bool linear, double origin,
                            double scale) {
    return B::interpolate(B::Frame(features.device()), {coordinates, batch_size, shape.vec()}, features, points,
                          or_absent(batch_indices),
                          {linear ? sparse::Interpolation::linear : sparse::Interpolation::nearest, origin, scale});
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor> octree_build(const Tensor& points, const Optional& batch_indices,
                                                                 int64_t batch_size, int64_t depth) {
    const sparse::Octree tree(B::Frame(points.device()), points, {depth, 0, batch_size}, or_absent(batch_indices));
    Tensor occupied = at::zeros({depth + 1, points.size(0)}, points.options().dtype(at::kLong));
    std::vector<int32_t> counts;
    for (int64_t level = 0; level <= depth; ++level) {
      const Tensor keys = tree.keys(level, true);
      occupied[level].narrow(0, 0, keys.size(0)).copy_(keys), counts.push_back(static_cast<int32_t>(keys.size(0)));
    }
    const Tensor leaves = at::constant_pad_nd(tree.leaves(), {0, 0, 0, points.size(0) - tree.leaves().size(0)});
    return {occupied, at::tensor(counts).to(points.device()), without_gradient("building an octree", leaves, {points}),
            tree.point_leaves().clone()};
  }

  static std::tuple<Tensor, Tensor, Tensor> octree_level(const Tensor& occupied, const Optional& parents,
                                                         int64_t batch_size, int64_t depth, int64_t full_depth,
                                                         bool nempty) {
    TENON_REQUIRE(depth >= 0 && depth <= TENON_SPARSE_OCTREE_MAX_DEPTH, "depth is ", depth,
                  "; it must be from 0 to 16");
    std::vector<Tensor> keys(
        static_cast<size_t>(std::max(depth, std::min<int64_t>(full_depth, TENON_SPARSE_OCTREE_MAX_DEPTH))) + 1,
        or_absent(parents));
    keys[static_cast<size_t>(depth)] = occupied;
    const auto tree = sparse::Octree::from_keys(B::Frame(occupied.device()), keys, full_depth, batch_size);
    return {tree.sparse({}, depth, nempty).sites().coordinates.clone(), tree.keys(depth, nempty).clone(),
            tree.children(depth, nempty).clone()};
  }

  static Tensor global_pool(const Tensor& features, const Tensor& coordinates, int64_t batch_size, Ints shape,
                            c10::string_view reduction) {
    return B::global_pool(B::Frame(features.device()), {coordinates, batch_size, shape.vec()}, features,
                          reduction_named(reduction));
  }

  static Tensor to_dense(const Tensor& features, const Tensor& coordinates, int64_t batch_size, Ints shape,
                         bool channels_last) {
    return B::to_dense(B::Frame(features.device()), {coordinates, batch_size, shape.vec()}, features,
                       channels_last ? Layout::channels_last : Layout::contiguous);
  }

  static std::tuple<Tensor, Tensor> from_dense(const Tensor& dense) {
    const auto result = sparse::from_dense(B::Frame(dense.device()), dense);
    return {result.features, result.sites().coordinates.clone()};
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Shape> voxelize(
      const Tensor& points, const Optional& batch_offsets, at::ArrayRef<double> voxel_size,
      at::ArrayRef<double> range_min, at::ArrayRef<double> range_max, int64_t max_points, int64_t max_voxels,
      c10::string_view reduction) {
    sparse::VoxelOptions options{voxel_size.vec(),           range_min.vec(), range_max.vec(), max_points, max_voxels,
                                 reduction_named(reduction), B::dtype(points)};
    options.with_points = options.with_point_voxels = true;
    const auto v = B::voxelize(B::Frame(points.device()), points, options, or_absent(batch_offsets));
    const Tensor kept =
        v.points.defined() ? v.points : at::empty({v.features.size(0), 0, v.features.size(1)}, points.options());
    return {v.features,     v.sites->sites().coordinates.clone(), kept, v.point_counts,
            v.point_voxels, v.sites->sites().spatial_shape};
  }
};

}  // namespace tenon::ops::detail

namespace tenon {

// Adds the sparse operators to the dispatcher as tenon::*. Calling it again does nothing.
inline void register_sparse_ops() {
  ops::detail::register_once("tenon::sparse_conv", [](torch::Library& library) {
    using namespace ops::detail;
    using Ops = SparseOps;
    define_kernels<SparseConvForward, SparseConvBackward, SparsePoolForward, SparsePoolBackward, ReduceBackward,
                   SitesForward, SparseSelect, AtPoints>(library);
    library.def(
        "sparse_find_sites(Tensor coordinates, int batch_size, int[] spatial_shape, int[] window) -> (Tensor, int[])",
        Ops::find_sites);
    library.def(
        "sparse_map(Tensor coordinates, int batch_size, int[] spatial_shape, int[] window, Tensor? output_coordinates, "
        "int[] output_shape, bool check, bool reused=False) -> (Tensor, int[])",
        Ops::map);
    library.def(
        "sparse_conv(Tensor features, Tensor weight, Tensor map, int[] descriptor, Tensor? bias=None, Tensor? "
        "residual=None) -> Tensor",
        Ops::conv);
    library.def("sparse_pool(Tensor features, Tensor map, int[] descriptor, str reduction, str activation) -> Tensor",
                Ops::pool);
    library.def(
        "sparse_global_pool(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, str reduction) "
        "-> Tensor",
        Ops::global_pool);
    library.def(
        "sparse_to_dense(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, bool channels_last) "
        "-> Tensor",
        Ops::to_dense);
    library.def("sparse_max_pool(Tensor features, Tensor map, int[] descriptor) -> (Tensor, Tensor)", Ops::max_pool);
    library.def("sparse_unpool(Tensor features, Tensor winners, Tensor map, int[] descriptor) -> Tensor", Ops::unpool);
    library.def("sparse_neighbors(Tensor map, int[] descriptor, int taps) -> Tensor", Ops::neighbors);
    library.def(
        "sparse_interpolate(Tensor features, Tensor coordinates, int batch_size, int[] spatial_shape, Tensor points, "
        "Tensor? batch_indices, bool linear, float origin, float scale) -> Tensor",
        Ops::interpolate);
    library.def(
        "octree_build(Tensor points, Tensor? batch_indices, int batch_size, int depth) -> (Tensor, Tensor, Tensor, "
        "Tensor)",
        Ops::octree_build);
    library.def(
        "octree_level(Tensor occupied, Tensor? parents, int batch_size, int depth, int full_depth, bool nempty) -> "
        "(Tensor, Tensor, Tensor)",
        Ops::octree_level);
    library.def("sparse_from_dense(Tensor dense) -> (Tensor, Tensor)", Ops::from_dense);
    library.def(
        "voxelize(Tensor points, Tensor? batch_offsets, float[] voxel_size, float[] range_min, float[] range_max, int "
        "max_points, "
        "int max_voxels, str reduction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, int[])",
        Ops::voxelize);
  });
}

}  // namespace tenon
