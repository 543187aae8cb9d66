//! Coordinates that crash or mislead other implementations.

use tenon_core::abi::{TENON_ERROR_CAPACITY_EXCEEDED, TENON_ERROR_INVALID_ARGUMENT as INVALID};
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::Arrangement::Contiguous;
use tenon_testkit::sparse::{Case, Kind, Site, TABLE};
use tenon_testkit::{Array, Failure, Rng, on_both_devices, seeds};

use crate::dense::dense_args;
use crate::fixture::{Bench, Map, conv_args, window};

on_both_devices!(
    a_duplicate_is_named,
    a_site_outside_the_grid_is_named,
    far_sites_never_alias,
    a_small_capacity_is_reported_with_the_size_needed,
    the_first_fault_stays_until_cleared,
    a_damaged_sorted_map_stays_in_bounds,
    hostile_coordinates_and_maps_stay_in_bounds
);

const SUBMANIFOLD: Case = TABLE[0];
const DOWN: Case = TABLE[1];

/// Sums each row's neighbours, whose features are 1, 10, 100 and so on.
fn neighbour_sums(bench: &mut Bench, map: &Map, inputs: usize, outputs: usize) -> Vec<f64> {
    let features = bench.place(&Array::from_fn(&[inputs, 1], |row| 10f64.powi(row as i32 % 6)), DType::F32);
    let (weight, output) =
        (bench.place(&Array::full(&[1, 3, 3, 3, 1], 1.0), DType::F32), bench.poisoned(&[outputs, 1], DType::F32));
    let forward = conv_args(map, [&features, &weight, &output], std::ptr::null(), 1);
    bench.convolve(&forward).unwrap();
    // So that hostile maps reach the gradients too.
    let gradients = [&[inputs, 1][..], &[1, 3, 3, 3, 1]].map(|shape| bench.poisoned(shape, DType::F32));
    let [grad_features, grad_weight] = gradients.each_ref().map(|gradient| gradient.pointer());
    let args = tenon_sparse_conv_backward_args {
        forward: &forward,
        grad_output: output.pointer(),
        grad_features,
        grad_weight,
        ..Growable::new()
    };
    bench.runner.run(tenon_sparse_conv_backward_workspace, tenon_sparse_conv_backward, &args).unwrap();
    assert!(gradients.iter().all(|gradient| gradient.read().values.iter().any(|value| value.is_finite())));
    output.read().values
}

fn submanifold(device: Device, list: &[[i64; 4]], shape: [i64; 3]) -> Result<Vec<f64>, Failure> {
    let mut bench = Bench::new(device, Contiguous);
    let sites = bench.sites(&list.iter().map(Site::from).collect::<Vec<_>>(), 0, 2, &shape);
    let map = bench.map(&sites, &window(&SUBMANIFOLD), None)?;
    let sums = neighbour_sums(&mut bench, &map, list.len(), list.len());
    bench.check().map(|()| sums)
}

fn a_duplicate_is_named(device: Device) {
    let list = [[0, 1, 2, 3], [1, 1, 2, 3], [0, 1, 2, 3]];
    let text = "rows 0 and 2 of input.coordinates are both [0, 1, 2, 3]; a site must not be duplicated";
    submanifold(device, &list, [8; 3]).unwrap_err().assert_is(INVALID, text);

    let mut bench = Bench::new(device, Contiguous);
    let sites = bench.sites(&list.map(Site::from), 0, 2, &[4; 3]);
    let (features, dense) =
        (bench.place(&Array::full(&[3, 1], 1.0), DType::F32), bench.poisoned(&[2, 1, 4, 4, 4], DType::F32));
    bench
        .runner
        .run(tenon_sparse_to_dense_workspace, tenon_sparse_to_dense, &dense_args(&bench, &sites, &features, &dense))
        .unwrap();
    bench.check().unwrap_err().assert_is(INVALID, "sparse_to_dense: rows 0 and 2 of sites.coordinates");
}

fn a_site_outside_the_grid_is_named(device: Device) {
    let wrapping = [[0, 1, 0, 6], [0, 1, 1, -1]];
    let text = "sparse_map_build: row 1 of input.coordinates is [0, 1, 1, -1], outside spatial_shape [8, 8, 8]";
    submanifold(device, &wrapping, [8; 3]).unwrap_err().assert_is(INVALID, text);
    assert_eq!(submanifold(device, &wrapping, [0; 3]), Ok(vec![1.0, 10.0]));
    submanifold(device, &[[2, 1, 1, 1]], [8; 3])
        .unwrap_err()
        .assert_is(INVALID, "row 0 of input.coordinates is [2, 1, 1, 1]; its batch index");
    submanifold(device, &[[0, 0, 1 << 20, 0]], [0; 3])
        .unwrap_err()
        .assert_is(INVALID, "an unbounded grid, whose limit is ±524288");

    let mut bench = Bench::new(device, Contiguous);
    let sites = bench.sites(&[vec![0, 0, 0, 1 << 19]], 0, 2, &[0; 3]);
    bench.find_sites(&sites, &window(&Case { kind: Kind::Transposed, ..DOWN }), None).unwrap();
    bench.check().unwrap_err().assert_is(INVALID, "sparse_find_sites: input row 0 reaches [0, ");
}

fn far_sites_never_alias(device: Device) {
    assert_eq!(
        submanifold(device, &[[0, 1, 1, 1], [0, 1025, 1, 2], [0, 1026, 2, 1]], [2048; 3]),
        Ok(vec![1.0, 110.0, 110.0])
    );
    let last = (1 << 20) - 1;
    assert_eq!(
        submanifold(device, &[[0, last, last, last], [1, 0, 0, 0], [0, 0, 0, 0]], [1 << 20; 3]),
        Ok(vec![1.0, 10.0, 100.0])
    );
}

/// Odd coordinates reach eight outputs each, so outputs outnumber inputs.
fn a_small_capacity_is_reported_with_the_size_needed(device: Device) {
    let mut bench = Bench::new(device, Contiguous);
    let list: Vec<_> = (0..1000).map(|i| vec![0, i / 100 * 4 + 1, i / 10 % 10 * 4 + 1, i % 10 * 4 + 1]).collect();
    let sites = bench.sites(&list, 0, 1, &[64; 3]);
    assert_eq!(bench.find_sites(&sites, &window(&DOWN), None).unwrap().read().len(), 8000);
    bench.check().unwrap();
    let short = bench.find_sites(&sites, &window(&DOWN), Some(1000)).unwrap();
    let map = bench.map(&sites, &window(&DOWN), Some(&short)).unwrap();
    assert_eq!(short.read().len(), 1000);
    neighbour_sums(&mut bench, &map, 1000, 1000);
    let text = "sparse_find_sites: output.coordinates has a capacity of 1000 rows; 8000 are needed";
    bench.check().unwrap_err().assert_is(TENON_ERROR_CAPACITY_EXCEEDED, text);
}

fn the_first_fault_stays_until_cleared(device: Device) {
    let mut bench = Bench::new(device, Contiguous);
    for x in [-1, -2] {
        bench.map(&bench.sites(&[vec![0, 0, 0, x]], 0, 1, &[8; 3]), &window(&SUBMANIFOLD), None).unwrap();
        bench.check().unwrap_err().assert_is(INVALID, "[0, 0, 0, -1]");
    }
    bench.clear();
    assert_eq!(bench.check(), Ok(()));
    bench.report.write(&Array::full(&[TENON_SPARSE_REPORT_SIZE], 77.0));
    bench.check().unwrap_err().assert_is(INVALID, "clear it before its first use");
}

#[test]
fn a_cpu_call_without_a_report_returns_its_fault() {
    let mut bench = Bench::new(Device::Cpu, Contiguous);
    let (input, output) = (bench.sites(&[vec![0, 9, 0, 0]], 0, 1, &[8; 3]), bench.room(8, 1, &[4; 3]));
    let args = tenon_sparse_find_sites_args {
        input: &*input.raw,
        window: &window(&DOWN),
        output: &*output.raw,
        ..Growable::new()
    };
    let failure = bench.runner.run(tenon_sparse_find_sites_workspace, tenon_sparse_find_sites, &args).unwrap_err();
    failure.assert_is(INVALID, "sparse_find_sites: row 0 of input.coordinates is [0, 9, 0, 0]");
}

/// A large map on a GPU also has an order and lists of taps.
fn a_damaged_sorted_map_stays_in_bounds(device: Device) {
    let (rows, mut bench, rng) = (30_000, Bench::new(device, Contiguous), &mut Rng::with_seed(1));
    let list: Vec<Site> = (0..rows as i64).map(|row| vec![0, 0, row / 200, row % 200]).collect();
    let map = bench.map(&bench.sites(&list, 0, 1, &[1, 200, 200]), &window(&TABLE[0]), None).unwrap();
    let words = [0, 1, 27, 28, 255, 26 << 8 | 1, 27 << 8 | 1, rows as i32, i32::MAX, i32::MIN, -1];
    let bytes = (0..map.memory.bytes() / 4).flat_map(|_| rng.choice(words).unwrap().to_le_bytes());
    map.memory.write(&bytes.collect::<Vec<_>>());
    let [features, weight, output] =
        [&[rows, 8][..], &[40, 3, 3, 3, 8], &[rows, 40]].map(|shape| bench.place(&Array::full(shape, 1.0), DType::F16));
    bench.convolve(&conv_args(&map, [&features, &weight, &output], std::ptr::null(), 1)).unwrap();
    assert!(output.read().values.iter().all(|sum| (0.0..=27.0 * 8.0).contains(sum)));
}

/// The guard bands, and compute-sanitizer on a GPU, would show a stray access.
fn hostile_coordinates_and_maps_stay_in_bounds(device: Device) {
    let extremes =
        [i32::MIN, i32::MIN + 1, -(1 << 30), -1, 0, 0, 0, 1, 1, 2, 7, 8, 1 << 19, 1 << 30, i32::MAX].map(i64::from);
    for seed in seeds(12) {
        let (rng, mut bench, shape) =
            (&mut Rng::with_seed(seed), Bench::new(device, Contiguous), [8 * (seed as i64 % 2); 3]);
        let list: Vec<Site> = (0..300).map(|_| (0..4).map(|_| rng.choice(extremes).unwrap()).collect()).collect();
        let sites = bench.sites(&list, 1, 2, &shape);
        sites.count.write(&Array::full(&[1], if seed % 4 < 2 { 300.0 } else { f64::from(i32::MAX) }));
        let case = Case { kind: [Kind::Regular, Kind::Transposed, Kind::Inverse][seed as usize % 3], ..DOWN };
        let found = (case.kind != Kind::Inverse).then(|| bench.find_sites(&sites, &window(&case), Some(301)).unwrap());
        let map = bench.map(&sites, &window(&case), found.as_ref().or(Some(&sites))).unwrap();
        neighbour_sums(&mut bench, &map, 301, 301);

        map.memory.write(
            &(0..map.memory.bytes() / 4)
                .flat_map(|_| (rng.choice(extremes).unwrap() as i32 | 256).to_le_bytes())
                .collect::<Vec<_>>(),
        );
        neighbour_sums(&mut bench, &map, 301, 301);
        if shape[0] != 0 {
            let (features, dense) =
                (bench.poisoned(&[301, 2], DType::F32), bench.poisoned(&[2, 2, 8, 8, 8], DType::F32));
            let args = dense_args(&bench, &sites, &features, &dense);
            bench.runner.run(tenon_sparse_to_dense_workspace, tenon_sparse_to_dense, &args).unwrap();
            bench.runner.run(tenon_sparse_from_dense_workspace, tenon_sparse_from_dense, &args).unwrap();
            // Reading checks the guard bands.
            _ = (dense.read(), features.read());
        }
        assert_eq!(bench.check().unwrap_err().status, INVALID, "seed {seed}");
    }
}
