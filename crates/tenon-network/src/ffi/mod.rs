//! The exports of `<tenon/network.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod library;
mod load;
mod run;

pub use library::*;
pub use load::*;
pub use run::*;
