//! To and from dense tensors, and global pooling.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::sparse::indices;
use tenon_testkit::{Arrangement, Array, Placed, Precision, Rng, on_both_devices};

use crate::fixture::{Bench, Sites, padded};
use crate::layers::REDUCTIONS;

on_both_devices!(dense_conversions_round_trip, global_pooling_matches_the_reference);

pub fn dense_args(bench: &Bench, sites: &Sites, features: &Placed, dense: &Placed) -> tenon_sparse_dense_args {
    let report = bench.report.pointer();
    tenon_sparse_dense_args {
        sites: &*sites.raw,
        features: features.pointer(),
        dense: dense.pointer(),
        report,
        ..Growable::new()
    }
}

pub fn check_round_trip(mut bench: Bench, dtype: DType, shape: &[i64]) {
    let (rng, channels, cells) = (&mut Rng::with_seed(0), 3, indices(&[&[2], shape].concat()));
    let mut active: Vec<usize> = (0..cells.len()).filter(|_| rng.u8(0..4) == 0).collect();
    let in_order: Vec<_> = active.iter().map(|&cell| cells[cell].clone()).collect();
    rng.shuffle(&mut active);
    // Only the last channel shows that a cell is active.
    let values =
        Array::from_fn(&[active.len(), channels], |i| if i % 3 == 2 { (1 + i % 100) as f64 } else { (i % 2) as f64 });
    let dense_shape: Vec<usize> = [2, channels].into_iter().chain(shape.iter().map(|&size| size as usize)).collect();
    let (mut expected, per_sample) = (Array::full(&dense_shape, 0.0), cells.len() / 2);
    for (i, &value) in values.values.iter().enumerate() {
        let cell = active[i / channels];
        expected.values[(cell / per_sample * channels + i % channels) * per_sample + cell % per_sample] = value;
    }

    let sites = bench.sites(&active.iter().map(|&cell| cells[cell].clone()).collect::<Vec<_>>(), 5, 2, shape);
    let (features, dense) =
        (bench.place(&padded(&values, sites.capacity(), f64::NAN), dtype), bench.poisoned(&dense_shape, dtype));
    bench
        .runner
        .run(tenon_sparse_to_dense_workspace, tenon_sparse_to_dense, &dense_args(&bench, &sites, &features, &dense))
        .unwrap();
    assert_eq!(dense.read(), expected);

    let back = bench.poisoned(&[sites.capacity(), channels], dtype);
    bench
        .runner
        .run(tenon_sparse_from_dense_workspace, tenon_sparse_from_dense, &dense_args(&bench, &sites, &back, &dense))
        .unwrap();
    assert_eq!(back.read(), padded(&values, sites.capacity(), 0.0));

    let found = bench.room(sites.capacity(), 2, shape);
    bench
        .runner
        .run(tenon_sparse_dense_sites_workspace, tenon_sparse_dense_sites, &dense_args(&bench, &found, &back, &dense))
        .unwrap();
    assert_eq!(found.read(), in_order);
    bench.check().unwrap();
}

fn dense_conversions_round_trip(device: Device) {
    for (index, shape) in [&[301][..], &[9, 11], &[41, 70, 51], &[3, 4, 5, 3]].into_iter().enumerate() {
        for (turn, dtype) in DType::FLOATS.into_iter().enumerate() {
            check_round_trip(Bench::new(device, Arrangement::ALL[(index + turn) % 4]), dtype, shape);
        }
    }
}

fn global_pooling_matches_the_reference(device: Device) {
    for (index, (rows, batch)) in [(0, 2), (700, 1), (5000, 4), (900, 300), (20_000, 3)].into_iter().enumerate() {
        let (rng, precision, mut bench) =
            (&mut Rng::with_seed(1), Precision::ALL[index], Bench::new(device, Arrangement::ALL[index % 4]));
        // Sample 1 stays empty.
        let list: Vec<_> = (0..rows)
            .map(|row| vec![Some(rng.i64(0..batch)).filter(|&sample| sample != 1).unwrap_or(0), row])
            .collect();
        let (sites, values) =
            (bench.sites(&list, 9, batch, &[0]), Array::normal(rng, &[list.len(), 7], 1.0, precision.dtype()));
        let features = bench.place(&padded(&values, sites.capacity(), f64::NAN), precision.dtype());
        for (reduction, reduce) in REDUCTIONS {
            let expected = Array::from_fn(&[batch as usize, 7], |i| {
                let own: Vec<_> = (0..list.len())
                    .filter(|&row| list[row][0] == i as i64 / 7)
                    .map(|row| values[[row, i % 7]])
                    .collect();
                if own.is_empty() { 0.0 } else { reduce(&own) }
            });
            let output = bench.poisoned(&expected.shape, precision.dtype());
            let (sites, features, report) = (&*sites.raw, features.pointer(), bench.report.pointer());
            let args = tenon_sparse_global_pool_args {
                sites,
                features,
                output: output.pointer(),
                report,
                reduction,
                ..Growable::new()
            };
            bench
                .runner
                .run(tenon_sparse_global_pool_forward_workspace, tenon_sparse_global_pool_forward, &args)
                .unwrap();
            output.read().assert_close(
                &expected,
                precision.tolerance(),
                &format!("{rows} rows, reduction {reduction}"),
            );
        }
        bench.check().unwrap();
    }
}
