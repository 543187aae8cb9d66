//! The exports of `libtenon_sparse.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
