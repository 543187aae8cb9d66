//! The exports of `<tenon/sparse.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod backward;
mod conv;
mod dense;
mod interpolate;
mod library;
mod map;
mod octree;
mod report;
mod voxelize;

pub use backward::*;
pub use conv::*;
pub use dense::*;
pub use interpolate::*;
pub use library::*;
pub use map::*;
pub use octree::*;
pub use report::*;
pub use voxelize::*;
