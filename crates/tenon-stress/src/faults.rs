//! Fails each driver call and cuBLAS call of each entry point in turn, and panics at each fault point. It needs the
//! stand-ins of `tests/stand_in`. Every trial is a forked child, so that it meets the work of a first call.

use std::io::{Read, Write};
use std::sync::atomic::Ordering::Relaxed;

use tenon_core::Device;
use tenon_core::abi::*;
use tenon_core::ffi::PANIC_COUNTDOWN;
use tenon_cuda::function_table;
use tenon_cuda::loader::Library;
use tenon_stress::catalogue::{self, Entry};
use tenon_stress::scene::Scene;
use tenon_testkit::{Buffer, Failure, call, gpu};

use crate::heap;

function_table!(StandIn {
    stand_in_fail(i32, i32);
    stand_in_failure_was_cublas();
    stand_in_thread_state();
    stand_in_resources();
    stand_in_work();
});

const OUT_OF_MEMORY: i32 = 2;
const ILLEGAL_ADDRESS: i32 = 700;
const UNKNOWN: i32 = 999;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Driver(i32),
    Panic,
}

/// Runs `trial` in a child and returns what it returns.
pub fn in_child(trial: impl FnOnce() -> String) -> String {
    let ((mut reader, mut writer), mut answer, mut status) = (std::io::pipe().unwrap(), String::new(), 0);
    // SAFETY: this process has one thread, and the child never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let result =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| writer.write_all(trial().as_bytes())));
            libc::_exit(result.is_err().into());
        }
        drop(writer);
        reader.read_to_string(&mut answer).unwrap();
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0, "a trial failed");
    answer
}

/// Injects `fault` at the `at`-th chance, or not at all for 0, and then calls again. Returns the resources and bytes
/// that this leaves behind and the first call's launches, which are -1 if it failed; or nothing if there were fewer chances.
fn trial(entry: &Entry, device: Device, own_stream: bool, fault: Fault, at: usize) -> String {
    let (stand_in, scene) =
        (StandIn::bind(&Library::open(c"libcuda.so.1").unwrap()).unwrap(), Scene::new(device, Vec::new()));
    // SAFETY: none of the stand-in's functions takes a pointer.
    let ask = |function: unsafe extern "C" fn() -> i32| unsafe { function() };
    // SAFETY: as above. It returns how many calls were left to go.
    let arm = |at: usize, code| unsafe { (stand_in.stand_in_fail)(at as i32, code) };
    let problem = (entry.build)(&scene);
    // A query would do a GPU's first-call work, so the workspace there is simply ample.
    let mut exec = if device == Device::Cpu { problem.prepare(&scene).unwrap() } else { scene.exec() };
    let ample = (device != Device::Cpu).then(|| Buffer::unused(1 << 28).unwrap());
    if let Some(ample) = &ample {
        (exec.workspace, exec.workspace_bytes, exec.flags) =
            (ample.address() as _, ample.bytes(), TENON_FLAG_LOAD_CUBLAS);
    }
    if !own_stream {
        exec.stream = std::ptr::null_mut();
    }
    gpu::leave();
    let both = || {
        problem.query.iter().try_for_each(|query| call(|error| query(&exec, &mut 0, error)))?;
        problem.run(&exec)
    };
    // The stand-in runs no kernels, so a self-test finds wrong answers.
    let usual = |outcome: &Result<(), Failure>| {
        outcome.as_ref().map_or_else(|failure| failure.message.contains("instead of"), |()| true)
    };
    let (found, work) = (ask(stand_in.stand_in_thread_state), ask(stand_in.stand_in_work));
    match fault {
        Fault::Driver(code) => _ = arm(at, code),
        Fault::Panic => PANIC_COUNTDOWN.store(at, Relaxed),
    }
    let outcome = both();
    if arm(0, 0) > 0 || PANIC_COUNTDOWN.swap(0, Relaxed) > 0 {
        return String::new();
    }
    let context = format!("{}, {fault:?} at {at}: {outcome:?}", entry.name);
    assert_eq!(ask(stand_in.stand_in_thread_state), found, "the context or the capture mode changed in {context}");
    let (work, status) =
        (ask(stand_in.stand_in_work) - work, outcome.as_ref().map_or_else(|failure| failure.status, |()| TENON_OK));
    let expected = match fault {
        Fault::Driver(OUT_OF_MEMORY) => TENON_ERROR_OUT_OF_MEMORY,
        Fault::Driver(ILLEGAL_ADDRESS) => TENON_ERROR_CUDA_CONTEXT_RUINED,
        Fault::Driver(_) if context.contains("cuInit") => TENON_ERROR_CUDA_UNAVAILABLE,
        Fault::Driver(_) => TENON_ERROR_CUDA,
        Fault::Panic => TENON_ERROR_INTERNAL,
    };
    let fell_back = usual(&outcome);
    assert!(
        fell_back || (status == expected && ask(stand_in.stand_in_failure_was_cublas) == 0),
        "wrong status in {context}"
    );
    drop((outcome, context));

    assert!(usual(&both()), "{} does not work after {fault:?} at {at}", entry.name);
    // A fallback loads a kernel that is otherwise not needed, and helper threads allocate as they please.
    let bytes = if fell_back && at > 0 || device == Device::Cpu { 0 } else { heap::LIVE_BYTES.load(Relaxed) };
    format!("{} {bytes} {}", ask(stand_in.stand_in_resources), if fell_back { work } else { -1 })
}

pub fn run(part_of_name: &str) {
    let mut trials = 0;
    for entry in catalogue::all().into_iter().filter(|entry| entry.name.contains(part_of_name)) {
        let gpu = Device::Cuda(0);
        for (device, own_stream, fault) in [
            (gpu, true, Fault::Driver(OUT_OF_MEMORY)),
            (gpu, false, Fault::Driver(UNKNOWN)),
            (gpu, true, Fault::Driver(ILLEGAL_ADDRESS)),
            (gpu, false, Fault::Panic),
            (Device::Cpu, false, Fault::Panic),
        ] {
            let left_by = |at| in_child(|| trial(&entry, device, own_stream, fault, at));
            let numbers = |text: String| text.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<isize>>();
            let clean = numbers(left_by(0));
            let held = heap::LIVE_BYTES.load(Relaxed);
            for at in 1.. {
                let inherited =
                    heap::LIVE_BYTES.load(Relaxed) - held + (clean.capacity() * size_of::<isize>()) as isize;
                let [resources, bytes, work] = numbers(left_by(at))[..] else { break };
                assert!(work < 0 || work == clean[2], "{} left work out after {fault:?} at {at}", entry.name);
                assert!(
                    resources <= clean[0] && bytes - inherited <= clean[1],
                    "{} leaks after {fault:?} at {at}: {resources} and {bytes}, not {clean:?}",
                    entry.name
                );
                trials += 1;
            }
        }
    }
    println!("{trials} faults injected");
}
