//! The stress tests' program. `tests/python/test_stress.py` runs it; a broken promise is a panic.

mod endurance;
mod faults;
mod heap;
mod launches;
mod lifetimes;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tenon_core::Device;
use tenon_stress::scene::Scene;
use tenon_stress::{catalogue, hostile};
use tenon_testkit::{Rng, Runner, seeds};

const USAGE: &str = "usage: tenon-stress list | faults [NAME] | launches SEEDS | no-memory | crowded | full | \
                     hostile cpu|gpu SEEDS [FIRST] | each cpu|gpu | calls cpu|gpu COUNT | handles cpu|gpu SEEDS";

fn attack(device: Device, count: u64, first: u64) {
    static CURRENT: AtomicU64 = AtomicU64::new(0);
    // A size past a limit must be refused at once, not looped over.
    std::thread::spawn(|| {
        loop {
            let seed = CURRENT.load(Relaxed);
            std::thread::sleep(std::time::Duration::from_secs(120));
            if seed == CURRENT.load(Relaxed) {
                eprintln!("TENON_TEST_SEED={seed} hangs");
                std::process::exit(1);
            }
        }
    });
    let (mut accepted, mut failed) = (0, Vec::new());
    for seed in seeds(first + count).skip_while(|&seed| seed < first) {
        CURRENT.store(seed, Relaxed);
        let mut random = Rng::with_seed(seed);
        let recipe: Vec<_> = (0..1 + 3 * random.usize(1..4)).map(|_| random.u8(..)).collect();
        match std::panic::catch_unwind(|| hostile::attack(device, &recipe)) {
            Ok(succeeded) => accepted += usize::from(succeeded),
            Err(_) => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "replay with TENON_TEST_SEED set to one of {failed:?}");
    println!("{accepted} of {count} calls were accepted");
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let device = |name| if name == "gpu" { Device::Cuda(0) } else { Device::Cpu };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["list"] => {
            for entry in catalogue::all() {
                let has_twin = (entry.build)(&Scene::new(Device::Cpu, Vec::new())).query.is_some();
                ["", "_workspace"][..1 + usize::from(has_twin)]
                    .iter()
                    .for_each(|suffix| println!("{}{suffix}", entry.name));
            }
        }
        ["faults"] => faults::run(""),
        ["faults", part_of_name] => faults::run(part_of_name),
        ["launches", count] => launches::run(count.parse().expect(USAGE)),
        ["no-memory"] => endurance::without_host_memory(),
        [how @ ("crowded" | "full")] => endurance::on_a_crowded_gpu(how == "full"),
        ["hostile", on, count] => attack(device(on), count.parse().expect(USAGE), 0),
        ["hostile", on, count, first] => attack(device(on), count.parse().expect(USAGE), first.parse().expect(USAGE)),
        ["handles", on, count] => lifetimes::run_rounds(device(on), count.parse().expect(USAGE)),
        ["each", on] => {
            for entry in catalogue::all() {
                let scene = Scene::new(device(on), Vec::new());
                let call = (entry.build)(&scene);
                call.run(&call.prepare(&scene).unwrap()).unwrap();
                Runner::new(device(on), 0).finish();
            }
        }
        ["calls", on, count] => endurance::many_calls(device(on), count.parse().expect(USAGE)),
        _ => panic!("{USAGE}"),
    }
}
