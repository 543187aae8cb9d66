//! The exports of `<tenon/deform.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod conv;
mod library;
mod sample;

pub use conv::*;
pub use library::*;
pub use sample::*;
