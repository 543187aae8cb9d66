//! Batches of tiny matrices, and a count for each batch entry.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_distance::ffi::*;
use tenon_testkit::distance::{Metric, hard_rows};
use tenon_testkit::{Arrangement, Array, Placed, Rng, Runner, on_both_devices, seeds};

use crate::matrix::{assert_distance, check};
use crate::nearest::sorted;

on_both_devices!(matrices_match_float64, each_entry_has_its_own_counts);

fn matrices_match_float64(device: Device) {
    for seed in seeds(66) {
        println!("seed {seed}");
        let (rng, kind) = (&mut Rng::with_seed(seed), seed as usize % 11);
        let metric = Metric::FLOAT.get(kind).copied().unwrap_or(Metric::Hamming);
        let dtype = [DType::F32, DType::F64, DType::F32, DType::BF16, DType::F32, DType::U8][seed as usize / 11 % 6];
        let dtype = if metric == Metric::Hamming { DType::U8 } else { dtype };
        let (width, leading) = (rng.choice([0, 2, 3, 17, 64, 300]).unwrap(), rng.choice([1, 4]).unwrap());
        let shapes = [[4, 5, rng.usize(1..8), width], [leading, 5, rng.usize(0..17), width]];
        let a = hard_rows(rng, &shapes[0], dtype, 0.0, &[]);
        let b = hard_rows(rng, &shapes[1], dtype, 0.0, &a.values);
        check(device, metric, dtype, [&a, &b], rng.choice(Arrangement::ALL).unwrap(), dtype != DType::U8);
    }
    let rows = [[0.0, 0.0], [1e20, -2e20], [3e-25, 4e-25], [3e-25, 5e-25], [f64::NAN, 1.0]];
    let a = Array::from_fn(&[4, 5, 5, 2], |at| rows[at / 2 % 5][at % 2]).rounded(DType::F32);
    Metric::FLOAT
        .into_iter()
        .for_each(|metric| check(device, metric, DType::F32, [&a, &a], Arrangement::Contiguous, false));
}

fn each_entry_has_its_own_counts(device: Device) {
    // Read in place, a few queries, tiles, and tiles that tensor cores would otherwise screen.
    for (batch, rows, width, k) in
        [(20, [9, 32], 3, 4), (20, [3, 50], 5, 40), (3, [5, 700], 9, 3), (3, [130, 200], 3, 5), (2, [70, 1100], 32, 2)]
    {
        let rng = &mut Rng::with_seed(k as u64);
        let place = |array: &Array, dtype| Placed::new(array, dtype, device, Arrangement::Sliced);
        let sides = rows.map(|rows| Array::normal(rng, &[batch, rows, width], 3.0, DType::F32).map(f64::round));
        let counts = rows
            .map(|rows| Array::from_fn(&[batch], |entry| if entry == 1 { rows } else { rng.usize(..=rows) } as f64));
        let (placed, placed_counts) =
            (sides.each_ref().map(|it| place(it, DType::F32)), counts.each_ref().map(|it| place(it, DType::I32)));
        let results = [DType::F32, DType::I64].map(|dtype| place(&Array::full(&[batch, rows[0], k], -7.0), dtype));
        let args = tenon_distance_knn_args {
            queries: placed[0].pointer(),
            points: placed[1].pointer(),
            query_count: placed_counts[0].pointer(),
            point_count: placed_counts[1].pointer(),
            distances: results[0].pointer(),
            indices: results[1].pointer(),
            metric: TENON_DISTANCE_MINKOWSKI,
            p: 2.0,
            ..Growable::new()
        };
        let mut runner = Runner::new(device, 0);
        runner.run(tenon_distance_knn_workspace, tenon_distance_knn, &args).unwrap();
        assert!(device == Device::Cpu || batch < 20 || runner.raw.workspace_bytes <= 3 * 8 * batch * rows[0] * k);
        let [distances, indices] = results.map(|result| result.read().values);
        for (at, query) in sides[0].values.chunks(width).enumerate() {
            let (entry, row) = (at / rows[0], (at % rows[0]) as f64);
            let points = &sides[1].values[entry * rows[1] * width..][..counts[1][[entry]] as usize * width];
            for (place, expected) in
                sorted(Metric::Norm(2.0), query, points, k, |_| row < counts[0][[entry]]).into_iter().enumerate()
            {
                assert_eq!(indices[at * k + place], expected.1, "{batch} of {rows:?}, query {at}");
                assert_distance(distances[at * k + place], expected.0, Metric::Norm(2.0), DType::F32);
            }
        }
    }
}
