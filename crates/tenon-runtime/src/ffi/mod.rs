//! The exports of `<tenon/runtime.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod context;
mod graph;
mod library;

pub use context::*;
pub use graph::*;
pub use library::*;
