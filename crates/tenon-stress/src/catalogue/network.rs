//! Network files. The calls need each other, so every entry is one life of a network, in which a turn spoils some step.

use std::ptr::{null, null_mut};

use ::tenon_network::ffi::*;
use tenon_core::DType;
use tenon_core::abi::*;
use tenon_core::ffi::Growable;

use super::{Call, Entry};
use crate::scene::Scene;

/// Every operator of format version 1, on a grid of 8 cells a side, from 3 channels.
const FILE: &[u8] = include_bytes!("../../../../tests/formats/network-v1.onnx");

const STEPS: [&str; 4] =
    ["tenon_network_load", "tenon_network_describe", "tenon_network_run", "tenon_network_results_get"];

/// Takes the steps in `order`.
fn life(s: &Scene, order: &'static [usize]) -> Call {
    let (device, margin) = (tenon_device { device_id: s.code(0), ..s.device.to_abi() }, s.real(1.5));
    let load = tenon_network_load_args { file: s.file(FILE), device, margin, reserved: s.code(0), ..Growable::new() };
    let (points, batch_size, flags) = (s.input(DType::F32, &[40, 3]), s.int(0), s.code(0) as u64);
    let (index, lacking) = (s.int(1), STEPS.map(|_| s.choice(false, &[true])));
    // SAFETY: the scene keeps the arguments, and every other pointer is null or to a local.
    Call::plain(move |exec, error| unsafe {
        let (mut network, mut results, mut values, mut info) = (null_mut(), null_mut(), null_mut(), Growable::new());
        let mut status = TENON_OK;
        for &step in order {
            let own = if lacking[step] { null() } else { network as *const _ };
            status = match step {
                _ if status != TENON_OK => break,
                0 => tenon_network_load(exec, &tenon_network_load_args { network: &mut network, ..load }, error),
                1 => tenon_network_describe(own, &mut info, error),
                2 => {
                    tenon_network_results_destroy(std::mem::replace(&mut results, null_mut()));
                    let results = &raw mut results;
                    let args =
                        tenon_network_run_args { network: own, points, batch_size, flags, results, ..Growable::new() };
                    tenon_network_run(exec, &args, error)
                }
                _ => {
                    // Results outlive their network.
                    tenon_network_destroy(std::mem::replace(&mut network, null_mut()));
                    let (results, values) = (if lacking[step] { null() } else { results as *const _ }, &raw mut values);
                    let args = tenon_network_results_get_args { results, index, values, ..Growable::new() };
                    tenon_network_results_get(exec, &args, error)
                }
            };
        }
        tenon_network_destroy(network);
        tenon_network_results_destroy(results);
        values.as_mut().into_iter().for_each(|array| array.release.unwrap()(array));
        status
    })
}

pub fn entries() -> Vec<Entry> {
    // The second frame is a warmed-up one.
    let builds: [fn(&Scene) -> Call; 4] =
        [|s| life(s, &[0]), |s| life(s, &[0, 1]), |s| life(s, &[0, 2, 2]), |s| life(s, &[0, 2, 3])];
    STEPS.into_iter().zip(builds).map(|(name, build)| Entry { name, build }).collect()
}
