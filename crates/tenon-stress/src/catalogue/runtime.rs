//! The runtime. Its calls need each other, so every entry is one life of a context, in which a turn spoils some step.

use std::ptr::null_mut;

use tenon_core::Device;
use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_runtime::ffi::*;

use super::{Call, Entry};
use crate::scene::Scene;

const STEPS: [&str; 9] = [
    "tenon_runtime_context_create",
    "tenon_runtime_context_lend",
    "tenon_runtime_allocate",
    "tenon_runtime_copy",
    "tenon_runtime_capture_begin",
    "tenon_runtime_capture_end",
    "tenon_runtime_graph_replay",
    "tenon_runtime_synchronize",
    "tenon_runtime_trim",
];

fn unless<T>(missing: bool, pointer: *mut T) -> *mut T {
    if missing { null_mut() } else { pointer }
}

fn life(s: &Scene) -> Call {
    let device = tenon_device { device_id: s.code(0), ..s.device.to_abi() };
    let args = s.sized(tenon_runtime_context_args { device, flags: s.code(0) as u64, ..Growable::new() });
    let (bytes, flags) = (s.choice(64, &[0, 1, usize::MAX]), s.code(1) as u64);
    let (nulls, order) = (STEPS.map(|_| s.choice(0, &[1, 2])), s.choice(0, &[1, 2]));
    let graphs = s.choice(s.device != Device::Cpu, &[true]);
    // SAFETY: the scene keeps the arguments, and every other pointer is null or to a local.
    Call::plain(move |_, error| unsafe {
        let (mut context, mut graph, mut exec, source) = (null_mut(), null_mut(), tenon_exec::new(), [7u8; 64]);
        let (mut memory, mut status) = (tenon_memory { data: null_mut(), owner: null_mut(), release: None }, TENON_OK);
        for (step, name) in STEPS.iter().enumerate().filter(|(step, _)| graphs || !(4..7).contains(step)) {
            let (own, lacks) = (unless(nulls[step] == 1, context), nulls[step] == 2);
            status = match name.trim_start_matches("tenon_runtime_") {
                "context_create" => tenon_runtime_context_create(args, unless(lacks, &mut context), error),
                "context_lend" => tenon_runtime_context_lend(own, unless(lacks, &mut exec), error),
                "allocate" => tenon_runtime_allocate(own, bytes, unless(lacks, &mut memory), error),
                "copy" => {
                    tenon_runtime_copy(own, unless(lacks, memory.data), source.as_ptr().cast(), bytes, flags, error)
                }
                "capture_begin" => tenon_runtime_capture_begin(own, error),
                "capture_end" => tenon_runtime_capture_end(own, unless(lacks, &mut graph), error),
                "graph_replay" => tenon_runtime_graph_replay(unless(lacks, graph), error),
                "synchronize" => tenon_runtime_synchronize(own, error),
                _ => tenon_runtime_trim(own, error),
            };
            if status != TENON_OK {
                tenon_runtime_capture_end(context, null_mut(), null_mut());
                break;
            }
        }
        for turn in 0..3 {
            match (order + turn) % 3 {
                0 => tenon_runtime_context_destroy(context),
                1 => tenon_runtime_graph_destroy(graph),
                _ => memory.release.into_iter().for_each(|release| release(memory.owner)),
            }
        }
        status
    })
}

pub fn entries() -> Vec<Entry> {
    STEPS.into_iter().map(|name| Entry { name, build: life }).collect()
}
