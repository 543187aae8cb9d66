//! The exports of `libtenon_network.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
