//! The CPU's tree against its blocks, to the bit, with every instruction set.

use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Problem};
use tenon_distance::check::Knn;
use tenon_distance::ffi::*;
use tenon_testkit::{Arrangement, Array, Placed, Rng, Runner, seeds};

/// A fourth column of zeros changes no distance, and keeps the search from a tree.
fn search(isa: Isa, dtype: DType, sides: &[Array; 2], width: usize, k: usize) -> [Vec<f64>; 2] {
    let place = |array: &Array, dtype| Placed::new(array, dtype, Device::Cpu, Arrangement::Contiguous);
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
    // SAFETY: the tensors outlive the call.
    Runner::new(Device::Cpu, 0).run_with_isa(&unsafe { Knn::check(&args) }.unwrap(), isa);
    results.map(|result| result.read().values)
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
        for isa in Isa::available() {
            assert!(search(isa, dtype, &sides, 3, k) == search(isa, dtype, &sides, 4, k), "seed {seed}, {isa:?}");
        }
    }
}
