//! Faults planted in the entry points through `TENON_TEST_PLANT`, to show that each check can fail.

use std::hint::black_box;
use std::sync::LazyLock;

use tenon_core::abi::TENON_ERROR_INTERNAL;
use tenon_testkit::{Failure, gpu};

/// Misbehaves after a call. `buffer` is the address and size of its last tensor on the CPU.
pub fn after_call(outcome: &mut Result<(), Failure>, buffer: Option<(usize, usize)>) {
    static PLANT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("TENON_TEST_PLANT").ok());
    let Some(plant) = PLANT.as_deref() else { return };
    // SAFETY: the byte is in the buffer or its guard band. Without bands this is the fault that a sanitizer must find.
    let flip = |address: usize| unsafe { *(address as *mut u8) ^= 1 };
    match (plant, outcome, buffer) {
        ("leak", _, _) | ("leak-on-failure", Err(_), _) => _ = Box::leak(black_box(Box::new([0u8; 64]))),
        ("allocate", _, _) => drop(black_box(vec![1u8; 64 << 10])),
        ("context", Err(_), _) => gpu::enter(),
        ("status", Err(failure), _) => failure.status = TENON_ERROR_INTERNAL,
        ("write", Err(_), Some((address, 1..))) => flip(address),
        ("overrun", Err(_), Some((address, bytes))) => flip(address + bytes + 256),
        _ => {}
    }
}
