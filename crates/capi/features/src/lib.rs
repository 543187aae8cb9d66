//! The exports of `libtenon_features.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
