//! The exports of `libtenon_doctor.so`.

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
