//! What must hold whatever the arguments are.

use std::sync::OnceLock;

use tenon_core::Device;
use tenon_core::abi::*;
use tenon_testkit::{Failure, Runner};

use crate::catalogue::{self, Entry, LARGE};
use crate::scene::{Scene, Turn};

/// A turned problem's outcome. It panics if a promise is broken.
pub fn check(entry: &Entry, scene: &Scene) -> Result<(), Failure> {
    let call = (entry.build)(scene);
    let outcome = call.prepare(scene).and_then(|exec| {
        let (before, outcome) = (scene.contents(), call.run(scene.sized(exec)));
        Runner::new(scene.device, 0).finish();
        let untouched = scene.contents() == before;
        assert!(
            outcome.is_ok() || untouched || scene.lacks_report.get(),
            "{} wrote before refusing: {outcome:?}",
            entry.name
        );
        outcome
    });
    if let Err(Failure { status, message }) = &outcome {
        let refusals = [
            TENON_ERROR_INVALID_ARGUMENT,
            TENON_ERROR_UNSUPPORTED,
            TENON_ERROR_WORKSPACE_TOO_SMALL,
            TENON_ERROR_CAPACITY_EXCEEDED,
            TENON_ERROR_CUDA_UNAVAILABLE,
        ];
        assert!(refusals.contains(status) && message.contains(": "), "{} gave status {status}: {message}", entry.name);
    }
    outcome
}

/// The small problems, each with its number of knobs.
fn targets(device: Device) -> &'static [(Entry, usize)] {
    static TARGETS: OnceLock<Vec<(Entry, usize)>> = OnceLock::new();
    let counted = |entry: Entry| {
        let scene = Scene::new(device, Vec::new());
        assert_eq!(check(&entry, &scene), Ok(()), "{}", entry.name);
        (entry, scene.knobs.get())
    };
    TARGETS.get_or_init(|| catalogue::all().into_iter().skip(LARGE).map(counted).collect())
}

/// `recipe` is a byte that picks the entry point, and three for each of up to four turns. Returns whether the call
/// succeeded. A process uses one device.
pub fn attack(device: Device, recipe: &[u8]) -> bool {
    let (Some((&which, turns)), targets) = (recipe.split_first(), targets(device)) else { return false };
    let (entry, knobs) = &targets[usize::from(which) % targets.len()];
    let turns: Vec<Turn> =
        turns.chunks_exact(3).take(4).map(|turn| (usize::from(turn[0]) % knobs, turn[1], turn[2])).collect();
    if std::env::var_os("TENON_TEST_SEED").is_some() {
        println!("{} with the turns {turns:?}", entry.name);
    }
    check(entry, &Scene::new(device, turns)).is_ok()
}
