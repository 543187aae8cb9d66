//! The exports of `<tenon/sparse.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod backward;
mod conv;
mod dense;
mod frame;
mod interpolate;
mod library;
mod map;
mod octree;
mod report;
mod site_set;
mod tree;
mod voxelize;

use tenon_core::abi::tenon_array;
use tenon_runtime::Array;

pub use backward::*;
pub use conv::*;
pub use dense::*;
pub use frame::*;
pub use interpolate::*;
pub use library::*;
pub use map::*;
pub use octree::*;
pub use report::*;
pub use site_set::*;
pub use tree::*;
pub use voxelize::*;

/// Stores an optional result, which is made only if the caller has a place for it.
///
/// # Safety
/// `target` is null or writable.
unsafe fn offer<T>(target: *mut T, make: impl FnOnce() -> T) {
    if !target.is_null() {
        // SAFETY: the caller's promise.
        unsafe { target.write_unaligned(make()) }
    }
}

/// The same for an array, with null for none.
unsafe fn offer_array(target: *mut *mut tenon_array, array: Option<&Array>) {
    // SAFETY: the caller's promise.
    unsafe { offer(target, || array.map_or(std::ptr::null_mut(), Array::export)) }
}
