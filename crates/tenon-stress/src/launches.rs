//! Varied problems on the stand-in driver, which refuses a launch that the GPU it plays has no room for.

use tenon_core::Device;
use tenon_core::abi::{TENON_ERROR_CUDA, TENON_ERROR_CUDA_UNAVAILABLE, TENON_ERROR_INTERNAL};
use tenon_stress::catalogue::{self, LARGE};
use tenon_stress::scene::Scene;
use tenon_testkit::seeds;

pub fn run(count: u64) {
    let mut accepted = 0;
    for entry in catalogue::all().into_iter().skip(LARGE) {
        let before = accepted;
        let mut computes = false;
        for seed in seeds(count) {
            let scene = Scene::varied(Device::Cuda(0), seed);
            let call = (entry.build)(&scene);
            computes = call.query.is_some();
            if !computes {
                break;
            }
            match call.prepare(&scene).and_then(|exec| call.run(&exec)) {
                Ok(()) => accepted += 1,
                Err(failure) => assert!(
                    ![TENON_ERROR_CUDA, TENON_ERROR_CUDA_UNAVAILABLE, TENON_ERROR_INTERNAL].contains(&failure.status),
                    "{} with seed {seed}: {failure:?}",
                    entry.name
                ),
            }
        }
        assert!(accepted > before || !computes, "{} refused every problem", entry.name);
    }
    println!("{accepted} calls were launched");
}
