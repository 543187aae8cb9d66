//! The exports of `<tenon/distance.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod index;
mod library;
mod pairs;

pub use index::*;
pub use library::*;
pub use pairs::*;
