//! Processes in trouble: no memory to spare, and a very long life.

use std::sync::atomic::Ordering::Relaxed;

use tenon_core::Device;
use tenon_core::abi::{TENON_ERROR_OUT_OF_MEMORY, TENON_FLAG_NO_CUBLAS, tenon_exec};
use tenon_cuda::loader::mapped_libraries;
use tenon_stress::catalogue::{self, LARGE};
use tenon_stress::scene::Scene;
use tenon_testkit::{Buffer, Runner, gpu};

use crate::heap;

fn pages(field: usize) -> usize {
    std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(field).unwrap().parse().unwrap()
}

/// Every entry point on the CPU, with no address space for a thread's stack, and each large allocation failing in turn.
pub fn without_host_memory() {
    for entry in catalogue::all() {
        crate::faults::in_child(|| {
            let scene = Scene::new(Device::Cpu, Vec::new());
            let call = (entry.build)(&scene);
            let exec = call.prepare(&scene).unwrap();
            // SAFETY: the limit is a local.
            unsafe {
                let room = (pages(0) * libc::sysconf(libc::_SC_PAGESIZE) as usize + (1 << 20)) as u64;
                assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: room, rlim_max: room }), 0);
            }
            for at in 1.. {
                let (status, failed) = heap::exhausted_at(at, || call.run(&exec).map_err(|failure| failure.status));
                assert_eq!(status, if failed { Err(TENON_ERROR_OUT_OF_MEMORY) } else { Ok(()) }, "{}", entry.name);
                if !failed {
                    break;
                }
            }
            String::new()
        });
    }
}

/// Every entry point on a GPU with whatever cuBLAS is loaded, and with all its memory taken if `full`. Each must give the
/// results that it gives without either, or, on a full GPU, say that memory is short and work once there is some.
pub fn on_a_crowded_gpu(full: bool) {
    let (device, copies) = (Device::Cuda(0), || mapped_libraries(|file| file.starts_with(b"libcublas.so")).len());
    let (loaded, mut refusals) = (copies(), 0);
    for (index, entry) in catalogue::all().into_iter().enumerate() {
        let results = |full: bool, flags: u32, refusals: &mut usize| {
            let scene = Scene::new(device, Vec::new());
            let call = (entry.build)(&scene);
            let exec = tenon_exec { flags, ..call.prepare(&scene).unwrap() };
            let mut ballast = Vec::new();
            for shift in (20..34).rev().filter(|_| full) {
                ballast.extend(std::iter::from_fn(|| Buffer::unused(1 << shift)));
            }
            if let Err(failure) = call.run(&exec) {
                assert!(full && failure.status == TENON_ERROR_OUT_OF_MEMORY, "{}: {failure:?}", entry.name);
                println!("{}", failure.message);
                ballast.clear();
                *refusals += 1;
                call.run(&exec).unwrap();
            }
            Runner::new(device, 0).finish();
            scene.contents()
        };
        let (got, expected) = (results(full, 0, &mut refusals), results(false, TENON_FLAG_NO_CUBLAS, &mut 0));
        // The last buffer is the workspace. Atomics and cuBLAS change the last bits of a deformable result.
        for (got, expected) in got.iter().zip(&expected).rev().skip(1).filter(|(got, expected)| got != expected) {
            let values = |bytes: &[u8]| -> Vec<f64> {
                let real = |word: &[u8]| {
                    word.try_into()
                        .map_or_else(|_| f32::from_ne_bytes(word.try_into().unwrap()).into(), f64::from_ne_bytes)
                };
                bytes.chunks_exact(if index < LARGE { 8 } else { 4 }).map(real).collect()
            };
            let close = values(got)
                .iter()
                .zip(values(expected))
                .all(|(got, expected)| (got - expected).abs() <= 1e-5 * (1.0 + expected.abs()));
            assert!(
                (close && entry.name.contains("deform")) || entry.name.ends_with("map_build"),
                "{} gives other results",
                entry.name
            );
        }
    }
    assert!(copies() == loaded, "Tenon loaded a cuBLAS");
    println!("{loaded} copies of cuBLAS, {refusals} calls short of memory");
}

/// Cycles through the small problems, and compares memory after a tenth of the calls and at the end.
pub fn many_calls(device: Device, calls: usize) {
    let scene = Scene::new(device, Vec::new());
    let problems =
        catalogue::all().into_iter().skip(LARGE).map(|entry| (entry.build)(&scene)).filter(|call| call.query.is_some());
    let problems: Vec<_> = problems.map(|call| (call.prepare(&scene).unwrap(), call)).collect();
    let memory_after = |calls| {
        problems.iter().cycle().take(calls).for_each(|(exec, call)| call.run(exec).unwrap());
        Runner::new(device, 0).finish();
        (heap::LIVE_BYTES.load(Relaxed), pages(1), if device == Device::Cpu { 0 } else { gpu::free_bytes() })
    };
    let (early, late) = (memory_after(calls / 10), memory_after(calls - calls / 10));
    println!("heap bytes, resident pages and free GPU bytes: {early:?} early, and {late:?} after {calls} calls");
    assert!(late.0 <= early.0 && late.1 <= early.1 + 256 && late.2 >= early.2, "memory is not flat");
}
