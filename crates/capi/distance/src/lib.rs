//! The exports of `libtenon_distance.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
