//! The exports of `libtenon_deform.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
