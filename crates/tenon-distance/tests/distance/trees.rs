//! The CPU's tree against its blocks, with every instruction set, and the GPU's against that, all to the bit.

use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Problem};
use tenon_distance::check::Knn;
use tenon_distance::ffi::*;
use tenon_testkit::{Arrangement, Array, Placed, Rng, Runner, seeds};

use crate::index::{CLOUD_KINDS, bits, cloud};

/// A fourth column of zeros changes no distance, and keeps the search from a tree. Without an `isa` it runs on the GPU.
fn search(isa: Option<Isa>, dtype: DType, sides: &[Array; 2], width: usize, k: usize) -> [Vec<u64>; 2] {
    let device = if isa.is_some() { Device::Cpu } else { Device::Cuda(0) };
    let place = |array: &Array, dtype| Placed::new(array, dtype, device, Arrangement::Contiguous);
    let [queries, points] = sides.each_ref().map(|side| {
        let values = side.values.chunks(3).flat_map(|row| row.iter().copied().chain([0.0]).take(width)).collect();
        place(&Array { shape: vec![side.shape[0], width], values }, dtype)
    });
    let results = [dtype, DType::I32].map(|dtype| place(&Array::full(&[sides[0].shape[0], k], -7.0), dtype));
    let args = tenon_distance_knn_args {
        queries: queries.pointer(),
        points: points.pointer(),
        distances: results[0].pointer(),
        indices: results[1].pointer(),
        metric: TENON_DISTANCE_MINKOWSKI,
        p: 2.0,
        ..Growable::new()
    };
    let mut runner = Runner::new(device, 0);
    match isa {
        // SAFETY: the tensors outlive the call.
        Some(isa) => runner.run_with_isa(&unsafe { Knn::check(&args) }.unwrap(), isa),
        None => runner.run(tenon_distance_knn_workspace, tenon_distance_knn, &args).unwrap(),
    }
    results.map(|result| bits(&result.read().values))
}

#[test]
fn a_tree_finds_the_same_bits() {
    for seed in seeds(24) {
        let rng = &mut Rng::with_seed(seed);
        let (dtype, k) = ([DType::F32, DType::F64][seed as usize % 2], rng.choice([1, 3, 20, 100]).unwrap());
        let (step, origin) = (rng.choice([1e-4, 0.1, 1.0]).unwrap(), rng.choice([0.0, 5e6]).unwrap());
        let sides = [130, rng.usize(200..6000)].map(|rows| {
            Array::normal(rng, &[rows, 3], 3.0, DType::F64).map(|it| (it / step).round() * step + origin).rounded(dtype)
        });
        for isa in Isa::available().into_iter().map(Some) {
            assert!(search(isa, dtype, &sides, 3, k) == search(isa, dtype, &sides, 4, k), "seed {seed}, {isa:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpus_tree_finds_the_same_bits() {
    for seed in seeds(CLOUD_KINDS) {
        let rng = &mut Rng::with_seed(seed);
        let (dtype, k) = ([DType::F32, DType::F64][seed as usize % 2], [1, 16, 40][seed as usize % 3]);
        // So many pairs pay for a tree.
        let sides = [1000, 68_000].map(|rows| cloud(rng, seed, &[rows, 3], dtype));
        assert!(search(None, dtype, &sides, 3, k) == search(Some(Isa::best()), dtype, &sides, 3, k), "seed {seed}");
    }
    let rng = &mut Rng::with_seed(0);
    let mut sides = [260, 260_000].map(|rows| cloud(rng, 0, &[rows, 3], DType::F32));
    sides[0].values[9..].fill(f64::NAN);
    sides[1].values[9..]
        .iter_mut()
        .step_by(2)
        .for_each(|value| *value = if rng.bool() { f64::NAN } else { f64::INFINITY });
    assert!(
        search(None, DType::F32, &sides, 3, 7) == search(Some(Isa::best()), DType::F32, &sides, 3, 7),
        "few finite points"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpus_tree_of_a_window_finds_the_same_matches() {
    let (rng, rows) = (&mut Rng::with_seed(0), [2100, 33_000]);
    let descriptors = rows.map(|rows| Array::from_fn(&[rows, 8], |_| rng.u8(..).into()));
    let positions =
        rows.map(|rows| Array::from_fn(&[rows, 2], |at| if at % 999 == 0 { f64::NAN } else { rng.u16(..600).into() }));
    let [on_cpu, on_gpu] = [Device::Cpu, Device::Cuda(0)].map(|device| {
        let place = |array: &Array, dtype| Placed::new(array, dtype, device, Arrangement::Sliced);
        let (sides, places) = (
            descriptors.each_ref().map(|it| place(it, DType::U8)),
            positions.each_ref().map(|it| place(it, DType::F64)),
        );
        let (matches, indices) =
            (place(&Array::full(&rows[..1], -7.0), DType::I32), place(&Array::full(&[rows[0], 2], -7.0), DType::I64));
        let count = place(&Array::full(&[1], 30_000.0), DType::I32);
        let args = tenon_distance_match_args {
            a: sides[0].pointer(),
            b: sides[1].pointer(),
            count_b: count.pointer(),
            positions_a: places[0].pointer(),
            positions_b: places[1].pointer(),
            matches: matches.pointer(),
            indices: indices.pointer(),
            radius: 4.0,
            ratio: 0.95,
            metric: TENON_DISTANCE_HAMMING,
            flags: TENON_DISTANCE_MATCH_MUTUAL,
            ..Growable::new()
        };
        Runner::new(device, 0).run(tenon_distance_match_workspace, tenon_distance_match, &args).unwrap();
        [matches.read(), indices.read()]
    });
    assert!(on_gpu == on_cpu && on_cpu[0].values.iter().filter(|&&row| row >= 0.0).count() > 1000);
}
