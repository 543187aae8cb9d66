//! Voxelisation against a serial loop.

use std::collections::HashMap;

use tenon_core::abi::{TENON_ERROR_CAPACITY_EXCEEDED, TENON_ERROR_INVALID_ARGUMENT};
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::sparse::Site;
use tenon_testkit::{Arrangement, Array, Failure, Placed, Rng, on_both_devices, seeds};

use crate::fixture::{Bench, Sites};
use crate::layers::REDUCTIONS;

on_both_devices!(
    random_scans_match_a_serial_loop,
    cells_come_from_a_float32_division,
    the_range_decides_which_points_stay,
    a_cloud_without_bounds_may_be_far_from_the_origin,
    bad_voxelisations_are_named
);

/// Each voxel's site and all its points, in the mode's order.
fn reference(
    args: &tenon_sparse_voxelize_args,
    points: &Array,
    dtype: DType,
    offsets: &[usize],
    dimensions: usize,
) -> Vec<(Site, Vec<usize>)> {
    let (mut voxels, mut rows) = (Vec::<(Site, Vec<usize>)>::new(), HashMap::<Site, usize>::new());
    for (sample, range) in offsets.windows(2).enumerate() {
        let first = voxels.len();
        for point in range[0]..range[1] {
            let cell = |a: usize| {
                let (p, low, size) = (points[[point, a]], args.range_min[a], args.voxel_size[a]);
                let cell = if dtype == DType::F64 {
                    (p - low) / size
                } else {
                    f64::from((p as f32 - low as f32) / size as f32)
                }
                .floor();
                let high = args.range_max[a];
                let [low, high, last] = [low, high, ((high - low) / size).round() - 1.0]
                    .map(|value| if dtype == DType::F64 { value } else { f64::from(value as f32) });
                let (kept, cell) =
                    if low == high { (p.is_finite(), cell) } else { ((low..high).contains(&p), cell.min(last)) };
                kept.then_some(cell as i64)
            };
            let Some(site) =
                [Some(sample as i64)].into_iter().chain((0..dimensions).rev().map(cell)).collect::<Option<Site>>()
            else {
                continue;
            };
            if let Some(&row) = rows.get(&site) {
                voxels[row].1.push(point);
            } else if args.max_voxels == 0 || voxels.len() - first < args.max_voxels as usize {
                rows.insert(site.clone(), voxels.len());
                voxels.push((site, vec![point]));
            }
        }
    }
    if args.mode == TENON_SPARSE_VOXELIZE_DYNAMIC {
        voxels.sort();
    }
    voxels
}

/// Whole pieces of 4096 values first, then those of 64, then the rest.
fn sum_in_pieces(values: &[f64]) -> f64 {
    let of_64 = |values: &[f64]| values.chunks(64).map(|piece| piece.iter().sum::<f64>()).sum::<f64>();
    let (large, rest) = values.split_at(values.len() / 4096 * 4096);
    let (small, single) = rest.split_at(rest.len() / 64 * 64);
    large.chunks(4096).map(of_64).sum::<f64>() + of_64(small) + single.iter().sum::<f64>()
}

fn run(bench: &mut Bench, args: tenon_sparse_voxelize_args, points: &Placed, sites: &Sites) -> Result<(), Failure> {
    let (points, coordinates, count, report) =
        (points.pointer(), sites.raw.coordinates, sites.raw.count, bench.report.pointer());
    let args = tenon_sparse_voxelize_args { points, coordinates, count, report, ..args };
    bench.runner.run(tenon_sparse_voxelize_workspace, tenon_sparse_voxelize, &args).and_then(|()| bench.check())
}

pub fn check_random_scan(device: Device, seed: u64, rows: usize) {
    let rng = &mut Rng::with_seed(seed);
    let (hard, bounded, limited, dimensions) =
        (seed.is_multiple_of(2), seed % 3 != 2, seed.is_multiple_of(4), rng.usize(1..5));
    let (mut bench, columns) =
        (Bench::new(device, rng.choice(Arrangement::ALL).unwrap()), dimensions + rng.usize(0..3));
    let ([dtype, feature_dtype], (reduction, reduce)) =
        ([(); 2].map(|()| rng.choice(DType::FLOATS).unwrap()), rng.choice(REDUCTIONS).unwrap());
    let mut values = Array::normal(rng, &[rows, columns], 2.0, dtype);
    // A crowd in one cell, as from a sensor's missing returns.
    for crowded in values.values.chunks_mut(columns).step_by(2).filter(|_| rows >= 5000) {
        crowded.iter_mut().for_each(|value| *value = 0.1 + *value / 200.0);
    }
    let far = if bounded { 1e30 } else { 900.0 };
    for (row, odd) in (0..rows).step_by(7).zip([f64::NAN, f64::INFINITY, f64::NEG_INFINITY, far, -far]) {
        values[[row, 0]] = odd;
    }
    let (values, mut offsets) =
        (values.rounded(dtype), (0..rng.usize(2..6)).map(|_| rng.usize(0..=rows)).collect::<Vec<_>>());
    offsets[0] = 0;
    offsets.sort();
    let placed_offsets = bench.place(&Array::from_fn(&[offsets.len()], |i| offsets[i] as f64), DType::I32);
    let batched = seed % 5 != 1;
    let offsets = if batched { offsets } else { vec![0, rows] };
    let mut args = tenon_sparse_voxelize_args {
        batch_offsets: if batched { placed_offsets.pointer() } else { std::ptr::null() },
        voxel_size: [0.3, 0.7, 1.1, 0.9],
        range_min: if bounded { [-3.0, -2.8, -3.3, -1.8] } else { [0.0; 4] },
        range_max: if bounded { [3.0, 4.2, 3.3, 2.7] } else { [0.0; 4] },
        max_points: if hard { rng.i64(1..6) } else { 0 },
        max_voxels: if limited { rng.i64(1..40) } else { 0 },
        mode: if hard { TENON_SPARSE_VOXELIZE_HARD } else { TENON_SPARSE_VOXELIZE_DYNAMIC },
        reduction,
        ..Growable::new()
    };

    let expected = reference(&args, &values, dtype, &offsets, dimensions);
    let (capacity, slots) = (expected.len() + rng.usize(0..3), args.max_points as usize);
    let kept = |voxel: usize| {
        expected.get(voxel).map_or(&[][..], |(_, all)| if hard { &all[..all.len().min(slots)] } else { all })
    };
    let (sites, features) =
        (bench.room(capacity, 1, &vec![0; dimensions]), bench.poisoned(&[capacity, columns], feature_dtype));
    let (voxels, counts, of_point) = (
        bench.poisoned(&[capacity, slots, columns], dtype),
        bench.poisoned(&[capacity], DType::I32),
        bench.place(&Array::full(&[rows], -7.0), DType::I32),
    );
    (args.features, args.point_counts, args.point_voxels) = (features.pointer(), counts.pointer(), of_point.pointer());
    args.voxels = if hard { voxels.pointer() } else { std::ptr::null() };
    let points = bench.place(&values, dtype);
    run(&mut bench, args, &points, &sites).unwrap();

    assert!(sites.read().iter().eq(expected.iter().map(|(site, _)| site)), "seed {seed}");
    assert!(counts.read() == Array::from_fn(&[capacity], |voxel| kept(voxel).len() as f64), "seed {seed}");
    let slot = |i: usize| {
        kept(i / columns / slots).get(i / columns % slots).map_or(0.0, |&point| values[[point, i % columns]])
    };
    assert!(voxels.read() == Array::from_fn(&[capacity, slots, columns], slot), "seed {seed}");
    let mut voxel_of_point = Array::full(&[rows], -1.0);
    expected
        .iter()
        .zip(0..)
        .for_each(|((_, all), voxel)| all.iter().for_each(|&point| voxel_of_point[[point]] = f64::from(voxel)));
    assert!(of_point.read() == voxel_of_point, "seed {seed}");
    // Every device adds the same float64 values in the same order, and rounds through float32.
    let reduced = Array::from_fn(&[capacity, columns], |i| {
        let own: Vec<_> = kept(i / columns).iter().map(|&point| values[[point, i % columns]]).collect();
        match reduction {
            _ if own.is_empty() => 0.0,
            TENON_SPARSE_REDUCE_MAX => reduce(&own),
            TENON_SPARSE_REDUCE_MEAN => sum_in_pieces(&own) / own.len() as f64,
            _ => sum_in_pieces(&own),
        }
    });
    assert!(features.read() == reduced.rounded(feature_dtype.sum_type()).rounded(feature_dtype), "seed {seed}");
}

fn random_scans_match_a_serial_loop(device: Device) {
    for seed in seeds(40) {
        check_random_scan(
            device,
            seed,
            if seed == 6 || seed % 10 == 1 { 300_000 } else { [3000, 1024, 0, 1, 257, 5000, 2049][seed as usize % 7] },
        );
    }
}

fn hard_args() -> tenon_sparse_voxelize_args {
    let mode = TENON_SPARSE_VOXELIZE_HARD;
    tenon_sparse_voxelize_args { voxel_size: [0.05; 4], range_max: [70.4; 4], max_points: 5, mode, ..Growable::new() }
}

/// In float64 the first point falls in cell 6; multiplied by the reciprocal, the second falls in 13.
fn cells_come_from_a_float32_division(device: Device) {
    let mut bench = Bench::new(device, Arrangement::Contiguous);
    let (points, sites) =
        (bench.place(&Array { shape: vec![2, 1], values: vec![0.35, 0.65] }, DType::F32), bench.room(2, 1, &[0]));
    run(&mut bench, hard_args(), &points, &sites).unwrap();
    assert_eq!(sites.read(), [[0, 7], [0, 12]]);
}

fn cells_of(
    device: Device,
    args: tenon_sparse_voxelize_args,
    dtype: DType,
    points: &[&[f64]],
) -> Result<Vec<Site>, Failure> {
    let (mut bench, dimensions) = (Bench::new(device, Arrangement::Contiguous), points[0].len());
    let values = Array { shape: vec![points.len(), dimensions], values: points.concat() };
    let (placed, sites) = (bench.place(&values, dtype), bench.room(points.len(), 1, &vec![0; dimensions]));
    run(&mut bench, args, &placed, &sites).map(|()| sites.read())
}

fn the_range_decides_which_points_stay(device: Device) {
    let with = |size: f64, low: f64, high: f64| tenon_sparse_voxelize_args {
        voxel_size: [size; 4],
        range_min: [low; 4],
        range_max: [high; 4],
        ..hard_args()
    };
    let cells = |args, points: &[&[f64]]| cells_of(device, args, DType::F32, points).unwrap().concat();
    assert_eq!(cells(with(0.16, -10.0, 40.0), &[&[39.99], &[-10.0], &[-10.01]]), [0, 312, 0, 0]);
    assert!(cells(with(0.16, -10.0, 40.0), &[&[40.05], &[40.0]]).is_empty());
    assert_eq!(cells(with(0.3, 0.0, 1.0), &[&[0.95]]), [0, 3]);
    // The float32 just before 40 is 80 from -40 once rounded.
    let edge: &[&[f64]] = &[&[40f32.next_down().into()]];
    assert_eq!(cells(with(0.05, -40.0, 40.0), edge), [0, 1599]);
    assert!(cells(tenon_sparse_voxelize_args { grid_size: [1600; 4], ..with(0.05, -40.0, 0.0) }, edge).is_empty());
    // Settings that have been through float32 add no cell.
    assert_eq!(cells(with(0.05, 0.0, 70.4f32.into()), &[&[70.4f32.next_down().into()]]), [0, 1407]);
}

fn a_cloud_without_bounds_may_be_far_from_the_origin(device: Device) {
    let args = tenon_sparse_voxelize_args { voxel_size: [0.1; 4], range_max: [0.0; 4], ..hard_args() };
    let cells = |points: &[&[f64]]| cells_of(device, args, DType::F64, points);
    let utm: &[&[f64]] =
        &[&[500_000.05, 4_100_000.05, 50.05], &[f64::NAN, 1e30, 0.0], &[500_100.05, 4_099_999.95, -0.05]];
    assert_eq!(cells(utm).unwrap(), [[0, 500, 41_000_000, 5_000_000], [0, -1, 40_999_999, 5_001_000]]);
    let refusal = |points, text| cells(points).unwrap_err().assert_is(TENON_ERROR_INVALID_ARGUMENT, text);
    refusal(&[&[0.0, 0.0], &[1.0, 2e8]], "row 1 of points has 2e8 in column 1, over 2^30 voxels");
    refusal(&[&[0.05; 3], &[1e7 + 0.05; 3]], "the points span [100000001, 100000001, 100000001] voxels");
}

fn bad_voxelisations_are_named(device: Device) {
    let mut bench = Bench::new(device, Arrangement::Contiguous);
    let (points, sites) = (bench.place(&Array::from_fn(&[9, 3], |i| i as f64), DType::F32), bench.room(4, 1, &[0; 3]));
    let offsets = [[0.0, 5.0, 3.0], [0.0, 2.0, 10.0], [-4.0, 1.0, 2.0], [3.0, 6.0, 9.0]]
        .map(|v| bench.place(&Array::from_fn(&[3], |i| v[i]), DType::I32));
    let with_offsets =
        |index: usize| tenon_sparse_voxelize_args { batch_offsets: offsets[index].pointer(), ..hard_args() };
    let invalid = TENON_ERROR_INVALID_ARGUMENT;
    for (args, status, text) in [
        (
            hard_args(),
            TENON_ERROR_CAPACITY_EXCEEDED,
            "sparse_voxelize: coordinates has a capacity of 4 rows; 9 are needed",
        ),
        (with_offsets(0), invalid, "batch_offsets[2] is 3"),
        (with_offsets(1), invalid, "batch_offsets[2] is 10"),
        (with_offsets(2), invalid, "batch_offsets[0] is -4"),
        (with_offsets(3), invalid, "batch_offsets[0] is 3; it must be 0"),
        (
            tenon_sparse_voxelize_args { voxel_size: [0.1, 0.0, 0.1, 0.0], ..hard_args() },
            invalid,
            "voxel_size is [0.1, 0.0, 0.1]",
        ),
        (
            tenon_sparse_voxelize_args { range_min: [0.0, 80.4, 0.0, 0.0], ..hard_args() },
            invalid,
            "give -200 cells on axis 1",
        ),
        (tenon_sparse_voxelize_args { max_points: 0, ..hard_args() }, invalid, "max_points is 0"),
        (tenon_sparse_voxelize_args { mode: TENON_SPARSE_VOXELIZE_DYNAMIC, ..hard_args() }, invalid, "max_points (5)"),
    ] {
        bench.clear();
        run(&mut bench, args, &points, &sites).unwrap_err().assert_is(status, text);
    }
}
