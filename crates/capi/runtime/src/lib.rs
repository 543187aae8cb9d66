//! The exports of `libtenon_runtime.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
