// Every operator on at::Tensor. Link Tenon::torch.
#pragma once

#include <tenon/torch/deform.hpp>
#include <tenon/torch/distance.hpp>
#include <tenon/torch/sparse_ops.hpp>

namespace tenon {

// Adds every operator to the dispatcher as tenon::*, which tenon::ops does not need. Calling it again does nothing.
inline void register_ops() {
  register_deform_ops();
  register_sparse_ops();
  register_distance_ops();
}

}  // namespace tenon
