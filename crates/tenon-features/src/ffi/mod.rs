//! The exports of `<tenon/features.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod extract;
mod library;
mod load;
mod matching;

pub use extract::*;
pub use library::*;
pub use load::*;
pub use matching::*;
