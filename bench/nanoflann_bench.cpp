// nanoflann as a library for bench/neighbours.py, on one thread.
#include <nanoflann.hpp>

namespace {

struct Cloud {
  const float* points;
  size_t count;

  size_t kdtree_get_point_count() const { return count; }
  float kdtree_get_pt(size_t point, size_t axis) const { return points[3 * point + axis]; }
  template <class Box>
  bool kdtree_get_bbox(Box&) const {
    return false;
  }
};

}  // namespace

// Builds a tree over `count` points, and writes the k least squared distances of as many queries.
extern "C" void search(const float* points, const float* queries, size_t count, size_t k, float* squares) {
  const Cloud cloud{points, count};
  const nanoflann::KDTreeSingleIndexAdaptor<nanoflann::L2_Simple_Adaptor<float, Cloud>, Cloud, 3> tree(3, cloud);
  std::vector<uint32_t> indices(k);
  for (size_t query = 0; query < count; ++query)
    tree.knnSearch(queries + 3 * query, k, indices.data(), squares + k * query);
}
