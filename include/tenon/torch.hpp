// Every operator on at::Tensor. Link Tenon::torch.
#pragma once

#include <tenon/torch/deform.hpp>

namespace tenon {

// Adds every operator to the dispatcher as tenon::*, which tenon::ops does not need. Calling it again does nothing.
inline void register_ops() { register_deform_ops(); }

}  // namespace tenon
