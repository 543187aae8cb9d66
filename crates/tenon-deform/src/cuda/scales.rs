//! The searches from which float16 columns get their scales; see `kernels/deform/backward_scales.cuh`.

use tenon_core::Tensor;
use tenon_cuda::Launch;
use tenon_cuda::params::Strided;

use crate::check::Backward;
use crate::params::{SEARCH_VALUES, SearchParams};

/// Of the incoming gradient, the weight and the mask. One that no wanted gradient depends on has no blocks.
pub fn searches(problem: &Backward) -> [SearchParams; 3] {
    let conv = &problem.conv;
    let if_multiplied = |tensor| problem.reaches_samples().then_some(tensor);
    let of = |tensor: Option<Tensor>, first_axis| tensor.map(|tensor| search(&tensor, first_axis)).unwrap_or_default();
    let mask = conv.mask.filter(|_| problem.weight.is_some());
    [of(if_multiplied(conv.output), 1), of(if_multiplied(conv.weight), 0), of(mask, 0)]
}

/// The axes from `first_axis` on may be reordered and merged.
fn search(tensor: &Tensor, first_axis: usize) -> SearchParams {
    let mut axes = [0, 1, 2, 3].map(|axis| (tensor.shape()[axis] as i64, tensor.strides()[axis] as i64));
    axes[first_axis..].sort_by_key(|&(size, stride)| (size > 1, -stride.abs()));
    let (mut sizes, mut values, mut inner) = ([1; 4], Strided::new(tensor), 4);
    for &(size, stride) in axes[first_axis..].iter().rev() {
        if inner < 4 && (size == 1 || stride == sizes[inner] * values.strides[inner]) {
            sizes[inner] *= size;
        } else {
            inner -= 1;
            (sizes[inner], values.strides[inner]) = (size, stride);
        }
    }
    if first_axis > 0 {
        sizes[0] = axes[0].0;
    }
    let blocks = sizes[0] as usize * (sizes[1..].iter().product::<i64>() as usize).div_ceil(SEARCH_VALUES as usize);
    SearchParams { values, sizes, blocks: Launch::striding(blocks * Launch::THREADS as usize).blocks[0] as u32 }
}
