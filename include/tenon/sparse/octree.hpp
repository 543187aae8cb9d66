// Octrees with ocnn's conventions, and their layers. Features are [rows, C] at one depth: with `nempty` there is a row
// for each non-empty node, and otherwise for each stored one.
#pragma once

#include <tenon/sparse/layers.hpp>

namespace tenon::sparse {

// Copies share one tree and its maps, which are made at first use.
template <class B>
class BasicOctree {
 public:
  using Tensor = typename B::Tensor;

  // See tenon_sparse_octree_args.
  BasicOctree(BasicFrame<B> frame, const Tensor& points, const OctreeOptions& options, const Tensor& batch_indices = {},
              const Tensor& point_count = {})
      : BasicOctree(std::move(frame), options) {
    const detail::Argument raw[] = {B::describe("points", points), B::describe("batch_indices", batch_indices),
                                    B::describe("point_count", point_count)};
    tenon_sparse_tree* tree = nullptr;
    tenon_array *leaves = nullptr, *point_leaves = nullptr;
    auto args = with_options<tenon_sparse_tree_build_args>(&tree);
    args.points = raw[0], args.batch_indices = raw[1], args.point_count = raw[2];
    args.leaves = &leaves, args.point_leaves = &point_leaves;
    frame_.backend().run(points, tenon_sparse_tree_build, args);
    const auto arrays = std::pair(detail::held(leaves), detail::held(point_leaves));
    handle_ = {tree, tenon_sparse_tree_destroy};
    leaves_ = frame_.backend().adopt(arrays.first), point_leaves_ = frame_.backend().adopt(arrays.second);
  }

  // From a copy of the non-empty int64 keys of each depth from 0 on, in ascending order, as in an octree that ocnn
  // built.
  static BasicOctree from_keys(BasicFrame<B> frame, const std::vector<Tensor>& keys, int64_t full_depth,
                               int64_t batch_size) {
    BasicOctree octree(std::move(frame), {static_cast<int64_t>(keys.size()) - 1, full_depth, batch_size});
    std::vector<detail::Argument> described;
    for (const Tensor& of_depth : keys) described.push_back(B::describe("keys", of_depth));
    const std::vector<const tenon_tensor*> raw(described.begin(), described.end());
    tenon_sparse_tree* tree = nullptr;
    auto args = octree.template with_options<tenon_sparse_tree_from_keys_args>(&tree);
    args.keys = raw.data(), args.device = octree.frame_.backend().device();
    octree.frame_.backend().run(tenon_sparse_tree_from_keys, args);
    octree.handle_ = {tree, tenon_sparse_tree_destroy};
    return octree;
  }

  const OctreeOptions& options() const { return options_; }
  const BasicFrame<B>& frame() const { return frame_; }
  // [leaves, F] in at least float32: the mean of each leaf's points, with the position in cells.
  const Tensor& leaves() const { return leaves_; }
  // int32 [N].
  const Tensor& point_leaves() const { return point_leaves_; }
  Tensor keys(int64_t depth, bool nempty) const {
    return frame_.backend().adopt(of_level(depth, nempty, &tenon_sparse_tree_level_args::keys));
  }
  // int32: each stored node's rank among the non-empty, or -1.
  Tensor children(int64_t depth, bool nempty = false) const {
    return frame_.backend().adopt(of_level(depth, nempty, &tenon_sparse_tree_level_args::children));
  }
  // The same features for the voxel layers, at (batch, x, y, z).
  BasicSparseTensor<B> sparse(const Tensor& features, int64_t depth, bool nempty) const {
    return {features, std::make_shared<detail::SiteSet<B>>(
                          frame_, of_level(depth, nempty, &tenon_sparse_tree_level_args::set), 3u)};
  }

  // int32 [rows, taps], with -1 for none. At stride 2 the rows are the non-empty parents.
  Tensor neighbors(int64_t depth, bool nempty, const std::string& kernel = "333", int64_t stride = 1) const {
    const Shape sizes = window(kernel, stride).kernel;
    return detail::neighbors_in(frame().backend(), map(depth, nempty, kernel, stride), sizes[0] * sizes[1] * sizes[2]);
  }

  // From the non-empty rows to the stored ones, with zeros for the empty; and back.
  Tensor pad(const Tensor& features, int64_t depth) const { return copy(features, depth, true); }
  Tensor depad(const Tensor& features, int64_t depth) const { return copy(features, depth, false); }

  Tensor average_pool(const Tensor& features, int64_t depth, bool nempty, const std::string& kernel = "222",
                      int64_t stride = 2) const {
    return B::pool(frame().backend(), map(depth, nempty, kernel, stride), features, Reduction::mean, Activation::none);
  }

  // To depth - 1: the result, and for each non-empty parent the child that won.
  std::pair<Tensor, Tensor> max_pool(const Tensor& features, int64_t depth, bool nempty) const {
    const auto pooled = B::pool_with_winners(frame().backend(), map(depth, nempty, "222", 2), features);
    return {nempty ? pooled.first : pad(pooled.first, depth - 1), pooled.second};
  }

  // To depth + 1.
  Tensor max_unpool(const Tensor& features, const Tensor& winners, int64_t depth, bool nempty) const {
    return B::unpool(frame().backend(), map(depth + 1, nempty, "222", 2), nempty ? features : depad(features, depth),
                     winners);
  }

  // [batch_size, C]: each sample's mean.
  Tensor global_pool(const Tensor& features, int64_t depth, bool nempty) const {
    return tenon::sparse::global_pool(sparse(features, depth, nempty), Reduction::mean);
  }

  // [N, C] at points whose coordinates are from -1 to 1.
  Tensor at_points(const Tensor& features, int64_t depth, bool nempty, const Tensor& points, Interpolation method,
                   const Tensor& batch_indices = {}) const {
    return interpolate(sparse(features, depth, nempty), points, {method, -1, std::ldexp(0.5, static_cast<int>(depth))},
                       batch_indices);
  }

 private:
  template <class>
  friend class BasicOctreeConv;
  using Map = detail::KernelMap<Tensor>;

  // The map from `depth` to itself, or at stride 2 to its non-empty parents; `transposed` reverses that.
  Map map(int64_t depth, bool nempty, const std::string& kernel, int64_t stride, bool transposed = false) const {
    const Shape extents = window(kernel, stride).kernel;
    auto args = detail::sized<tenon_sparse_tree_map_args>();
    std::copy(extents.begin(), extents.end(), args.kernel);
    args.stride = stride, args.flags = nempty ? TENON_SPARSE_OCTREE_NEMPTY : 0;
    return map(args, depth, transposed);
  }

  Map map(tenon_sparse_tree_map_args args, int64_t depth, bool transposed) const {
    tenon_sparse_held_map found;
    args.tree = handle_.get(), args.depth = depth, args.map = &found;
    if (transposed) args.flags |= TENON_SPARSE_OCTREE_TRANSPOSED;
    frame_.backend().run(tenon_sparse_tree_map, args);
    return detail::held(frame_.backend(), found);
  }

  // `kernel` lists the extents along x, y and z. 3 is the offsets -1 to 1, and 2 is 0 and 1.
  static Window window(const std::string& kernel, int64_t stride) {
    if (kernel.size() != 3 || kernel.find_first_not_of("123") != std::string::npos)
      B::refuse("the kernel is '" + kernel + "'; it must be three extents from 1 to 3, such as '333'");
    if (stride != 1 && stride != 2) B::refuse("the stride is " + std::to_string(stride) + "; it must be 1 or 2");
    Window geometry = Window::regular({}, {stride}, {});
    for (const char extent : kernel) geometry.kernel.push_back(extent - '0'), geometry.padding.push_back(extent == '3');
    return geometry;
  }

  BasicOctree(BasicFrame<B> frame, const OctreeOptions& options) : frame_(std::move(frame)), options_(options) {}

  template <class Args>
  Args with_options(tenon_sparse_tree** tree) const {
    auto args = detail::sized<Args>();
    args.frame = frame_.handle(), args.tree = tree;
    args.depth = options_.depth, args.full_depth = options_.full_depth, args.batch_size = options_.batch_size;
    return args;
  }

  template <class Result>
  std::shared_ptr<Result> of_level(int64_t depth, bool nempty, Result** tenon_sparse_tree_level_args::* field) const {
    Result* result = nullptr;
    auto args = detail::sized<tenon_sparse_tree_level_args>();
    args.tree = handle_.get(), args.depth = depth, args.flags = nempty ? TENON_SPARSE_OCTREE_NEMPTY : 0;
    args.*field = &result;
    frame_.backend().run(tenon_sparse_tree_level, args);
    return detail::held(result);
  }

  Tensor copy(const Tensor& features, int64_t depth, bool from_nempty) const {
    auto args = detail::sized<tenon_sparse_tree_map_args>();
    args.flags = TENON_SPARSE_OCTREE_DEPAD;
    return B::pool(frame_.backend(), map(args, depth, from_nempty), features, Reduction::sum, Activation::none);
  }

  BasicFrame<B> frame_;
  OctreeOptions options_;
  std::shared_ptr<tenon_sparse_tree> handle_;
  Tensor leaves_, point_leaves_;
};

// ocnn's OctreeConv, OctreeDWConv and OctreeDeconv. At stride 2 a convolution goes to depth - 1, and a deconvolution to
// depth + 1.
template <class B>
class BasicOctreeConv {
 public:
  using Tensor = typename B::Tensor;

  // Set its bias, activation and batch norm here.
  BasicConv<B> conv;

  // `weights` is [taps, C / groups, Co]. A depthwise layer's is [taps, 1, C], with C groups.
  BasicOctreeConv(const std::string& kernel, int64_t stride, bool nempty, const Tensor& weights, int64_t groups = 1)
      : conv(BasicOctree<B>::window(kernel, stride), weights, WeightLayout::ocnn, groups),
        kernel_(kernel),
        stride_(stride),
        nempty_(nempty) {}

  // `weights` is [taps, Co, C].
  static BasicOctreeConv deconvolution(const std::string& kernel, int64_t stride, bool nempty, const Tensor& weights) {
    BasicOctreeConv layer(kernel, stride, nempty, weights);
    layer.conv.layout = WeightLayout::ocnn_transposed, layer.transposed_ = true;
    return layer;
  }

  // `residual` is added before the activation. At stride 2 without `nempty` a convolution's has the non-empty rows.
  Tensor operator()(const Tensor& features, const BasicOctree<B>& octree, int64_t depth,
                    const Tensor& residual = {}) const {
    const bool has_empty_parents = stride_ == 2 && !nempty_;
    // Empty parents get zeros after the epilogue, where ocnn's batch norm would shift them.
    if (has_empty_parents && !transposed_ && conv.epilogue.scale.defined())
      B::refuse(
          "at stride 2 without nempty, a batch norm cannot be folded; give it to a depthwise '111' layer of ones");
    const auto map = octree.map(transposed_ ? depth + stride_ - 1 : depth, nempty_, kernel_, stride_, transposed_);
    BasicEpilogue<Tensor> epilogue = conv.epilogue;
    epilogue.residual = residual;
    const Tensor result =
        conv.convolve(octree.frame().backend(), map,
                      transposed_ && has_empty_parents ? octree.depad(features, depth) : features, epilogue);
    return !transposed_ && has_empty_parents ? octree.pad(result, depth - 1) : result;
  }

 private:
  std::string kernel_;
  int64_t stride_;
  bool nempty_, transposed_ = false;
};

}  // namespace tenon::sparse
