//! A libFuzzer target over the network importer and the passes; see `make fuzz`.
#![no_main]

use tenon_core::Error;
use tenon_network::{onnx, passes};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    match onnx::import(file.into()) {
        Ok(mut graph) => assert_eq!(passes::optimise(&mut graph).len(), graph.nodes.len()),
        Err(refusal) => assert!(matches!(refusal, Error::Invalid(_) | Error::Unsupported(_)), "{refusal}"),
    }
});
