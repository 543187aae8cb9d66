//! Octrees against sets of cells, and interpolation against its formula.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::null;

use tenon_core::abi::{
    TENON_ERROR_CAPACITY_EXCEEDED, TENON_ERROR_INVALID_ARGUMENT as INVALID, TENON_ERROR_UNSUPPORTED,
};
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::sparse::{Site, TABLE, indices};
use tenon_testkit::{Arrangement, Array, Failure, Placed, Precision, Rng, on_both_devices, seeds};

use crate::fixture::{Bench, padded, window};

on_both_devices!(random_trees_match_sets_of_cells, bad_points_and_depths_are_named, interpolation_matches_the_formula);

fn key(site: &Site) -> u64 {
    (0..48).fold((site[0] as u64) << 48, |key, bit| key | (site[3 - bit % 3] as u64 >> (bit / 3) & 1) << bit)
}

fn in_key_order(sites: impl IntoIterator<Item = Site>) -> Vec<Site> {
    sites.into_iter().map(|site| (key(&site), site)).collect::<BTreeMap<_, _>>().into_values().collect()
}

fn column(values: impl IntoIterator<Item = f64>, rows: usize, filler: f64) -> Array {
    Array { shape: vec![rows], values: values.into_iter().chain(std::iter::repeat(filler)).take(rows).collect() }
}

/// The occupied keys, the counts, the leaves and each point's leaf. The last point does not count.
fn build(
    bench: &mut Bench,
    points: &Array,
    dtype: DType,
    samples: &[f64],
    [batch_size, depth]: [i64; 2],
    capacity: usize,
) -> Result<[Array; 4], Failure> {
    let (rows, levels) = (points.shape[0], depth.clamp(0, 17) as usize + 1);
    let (placed, samples) = (
        bench.place(&padded(points, rows + 1, f64::NAN), dtype),
        bench.place(&column(samples.to_vec(), rows + 1, -1.0), DType::I32),
    );
    let point_count = bench.place(&Array::full(&[1], rows as f64), DType::I32);
    let kinds = [
        (&[levels, capacity][..], DType::I64),
        (&[levels], DType::I32),
        (&[capacity, points.shape[1]], dtype.sum_type()),
        (&[rows + 1], DType::I32),
    ];
    let results = kinds.map(|(shape, dtype)| bench.place(&Array::full(shape, 77.0), dtype));
    let [occupied, counts, leaves, point_leaves] = results.each_ref().map(Placed::pointer);
    let args = tenon_sparse_octree_args {
        points: placed.pointer(),
        batch_indices: samples.pointer(),
        point_count: point_count.pointer(),
        occupied,
        counts,
        leaves,
        point_leaves,
        report: bench.report.pointer(),
        batch_size,
        depth,
        ..Growable::new()
    };
    bench.clear();
    bench.runner.run(tenon_sparse_octree_build_workspace, tenon_sparse_octree_build, &args)?;
    bench.check().map(|()| results.each_ref().map(Placed::read))
}

/// Sample 1 stays empty, and one point is in each far corner.
pub fn check_random_tree(device: Device, seed: u64, rows: usize) {
    let rng = &mut Rng::with_seed(seed);
    let (depth, full_depth, dtype) =
        ([16, 4, 0, 7][seed as usize % 4], rng.usize(0..3), rng.choice(DType::FLOATS).unwrap());
    let mut bench = Bench::new(device, rng.choice(Arrangement::ALL).unwrap());
    let mut points = Array::normal(rng, &[rows, 5], 0.3, dtype).map(|value| value.clamp(-1.0, 1.0));
    // Padding at the origin.
    points.values.chunks_mut(5).step_by(2).filter(|_| rows > 10_000).for_each(|point| point[..3].fill(0.0));
    points.values.iter_mut().take(10).enumerate().for_each(|(i, value)| *value = if i < 5 { 1.0 } else { -1.0 });
    let samples: Vec<f64> = (0..rows).map(|_| 2.0 * f64::from(rng.u8(0..2))).collect();
    let side = f64::from(1 << depth);
    let in_cells =
        |value: f64| if dtype == DType::F64 { value + 1.0 } else { (value as f32 + 1.0).into() } * side / 2.0;
    let site_at = |point: usize, d: usize| -> Site {
        let cells = (0..3).map(|axis| in_cells(points[[point, axis]]).min(side - 1.0) as i64 >> (depth - d));
        [samples[point] as i64].into_iter().chain(cells).collect()
    };
    let occupied: Vec<_> = (0..=depth).map(|d| in_key_order((0..rows).map(|point| site_at(point, d)))).collect();
    let keys_of = |sites: &[Site], rows| column(sites.iter().map(|site| key(site) as f64), rows, 0.0);
    let capacity = occupied[depth].len() + 2;
    let [keys, counts, leaves, point_leaves] =
        build(&mut bench, &points, dtype, &samples, [3, depth as i64], capacity).unwrap();
    assert!(
        keys.values.iter().copied().eq(occupied.iter().flat_map(|sites| keys_of(sites, capacity).values)),
        "seed {seed}"
    );
    assert!(counts.values.iter().copied().eq(occupied.iter().map(|sites| sites.len() as f64)), "seed {seed}");
    let owners: Vec<_> = (0..rows)
        .map(|point| occupied[depth].binary_search_by_key(&key(&site_at(point, depth)), key).unwrap())
        .collect();
    assert!(point_leaves == column(owners.iter().map(|&leaf| leaf as f64), rows + 1, -1.0), "seed {seed}");
    let (mut means, mut sizes) = (Array::full(&leaves.shape, 0.0), vec![0.0; capacity]);
    owners.iter().for_each(|&leaf| sizes[leaf] += 1.0);
    for (i, &value) in points.values.iter().enumerate() {
        means[[owners[i / 5], i % 5]] += if i % 5 < 3 { in_cells(value) } else { value } / sizes[owners[i / 5]];
    }
    leaves.assert_close(&means, 2e-7, "leaves");

    for (d, flags) in (0..=depth).filter(|d| d % 5 < 4).flat_map(|d| [(d, 0), (d, TENON_SPARSE_OCTREE_NEMPTY)]) {
        let (nempty, shape) = (flags != 0, [1 << d; 3]);
        let expected = match nempty {
            _ if d < full_depth || (d == full_depth && !nempty) => in_key_order(indices(&[3, 1 << d, 1 << d, 1 << d])),
            true => occupied[d].clone(),
            false => in_key_order(occupied[d - 1].iter().flat_map(|p| {
                indices(&[2; 3]).into_iter().map(|k| vec![p[0], 2 * p[1] + k[0], 2 * p[2] + k[1], 2 * p[3] + k[2]])
            })),
        };
        let lists = [d, d.max(1) - 1].map(|d| {
            [(keys_of(&occupied[d], capacity), DType::I64), (Array::full(&[1], occupied[d].len() as f64), DType::I32)]
                .map(|(array, dtype)| bench.place(&array, dtype))
        });
        let (sites, [[own, occupied_count], [parents, parent_count]]) = (
            bench.room(expected.len() + 3, 3, &shape),
            lists.each_ref().map(|list| list.each_ref().map(Placed::pointer)),
        );
        let [keys, children] =
            [DType::I64, DType::I32].map(|dtype| bench.place(&Array::full(&[sites.capacity()], 77.0), dtype));
        let args = tenon_sparse_octree_level_args {
            occupied: own,
            occupied_count,
            parents,
            parent_count,
            sites: &*sites.raw,
            keys: keys.pointer(),
            children: children.pointer(),
            report: bench.report.pointer(),
            depth: d as i64,
            full_depth: full_depth as i64,
            flags,
            ..Growable::new()
        };
        bench.runner.run(tenon_sparse_octree_level_workspace, tenon_sparse_octree_level, &args).unwrap();
        assert!(
            sites.read() == expected && keys.read() == keys_of(&expected, sites.capacity()),
            "seed {seed}, depth {d}"
        );
        let rank = |sites: &[Site], site: &Site| {
            sites
                .binary_search_by_key(&key(site), key)
                .ok()
                .filter(|&row| sites[row] == *site)
                .map_or(-1.0, |row| row as f64)
        };
        let ranks = expected.iter().map(|site| rank(if d < full_depth { &expected } else { &occupied[d] }, site));
        assert!(children.read() == column(ranks, sites.capacity(), -1.0), "seed {seed}, depth {d}");

        if d == depth.min(3) {
            let (map, table) = (
                bench.map(&sites, &window(&TABLE[0]), None).unwrap(),
                bench.place(&Array::full(&[sites.capacity(), 27], 77.0), DType::I32),
            );
            let args = tenon_sparse_neighbors_args { map: &*map.raw, neighbors: table.pointer(), ..Growable::new() };
            bench.runner.run(tenon_sparse_neighbors_workspace, tenon_sparse_neighbors, &args).unwrap();
            let around = expected.iter().flat_map(|s| {
                indices(&[3; 3])
                    .into_iter()
                    .map(|k| rank(&expected, &vec![s[0], s[1] + k[0] - 1, s[2] + k[1] - 1, s[3] + k[2] - 1]))
            });
            assert!(table.read().values == column(around, 27 * sites.capacity(), -1.0).values, "seed {seed}");
        }
    }
    bench.check().unwrap();
}

fn random_trees_match_sets_of_cells(device: Device) {
    seeds(16).for_each(|seed| check_random_tree(device, seed, [900, 2049, 0, 3, 20_000][seed as usize % 5]));
}

fn bad_points_and_depths_are_named(device: Device) {
    let mut bench = Bench::new(device, Arrangement::Contiguous);
    for (value, sample, sizes, capacity, status, text) in [
        (
            f64::NAN,
            0.0,
            [2, 5],
            3,
            INVALID,
            "sparse_octree_build: row 1 of points has NaN in column 2; positions must be from -1 to 1",
        ),
        (1.5, 0.0, [2, 5], 3, INVALID, "row 1 of points has 1.5 in column 2"),
        (f64::NEG_INFINITY, 0.0, [2, 5], 3, INVALID, "has -inf in column 2"),
        (0.0, 2.0, [2, 5], 3, INVALID, "batch_indices[1] is 2; it must be from 0 to below batch_size (2)"),
        (0.0, -3.0, [2, 5], 3, INVALID, "batch_indices[1] is -3"),
        (0.0, 0.0, [2, 17], 3, TENON_ERROR_UNSUPPORTED, "depth is 17; the limit is 16"),
        (0.0, 0.0, [2, -1], 3, INVALID, "depth is -1"),
        (0.0, 0.0, [0, 5], 3, INVALID, "batch_size is 0"),
        (0.0, 1.0, [2, 5], 1, TENON_ERROR_CAPACITY_EXCEEDED, "occupied has a capacity of 1 rows; 2 are needed"),
    ] {
        let points = Array::from_fn(&[3, 3], |i| if i == 5 { value } else { 0.0 });
        build(&mut bench, &points, DType::F32, &[0.0, sample, 0.0], sizes, capacity)
            .unwrap_err()
            .assert_is(status, text);
    }
}

pub fn check_interpolation(device: Device, seed: u64, rows: usize) {
    let (rng, precision, linear) = (&mut Rng::with_seed(seed), Precision::ALL[seed as usize % 5], seed % 2 == 1);
    let (dimensions, dtype, mut bench) =
        (1 + seed as usize / 2 % 4, precision.dtype(), Bench::new(device, rng.choice(Arrangement::ALL).unwrap()));
    let shape = vec![4; dimensions];
    let list: Vec<_> = indices(&[&[2], &shape[..]].concat())
        .into_iter()
        .filter(|_| rng.bool())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    // On a lattice of 1/64, so that positions are exact in every type.
    let mut points = Array::from_fn(&[rows, dimensions], |_| f64::from(rng.i32(-80..80)) / 64.0);
    [f64::NAN, f64::INFINITY, -1e30].into_iter().enumerate().for_each(|(row, odd)| points[[row, 0]] = odd);
    let samples = Array::from_fn(&[rows], |_| rng.i32(-1..3).into());
    let [x, g] = [list.len(), rows].map(|rows| Array::normal(rng, &[rows, 11], 1.0, dtype));
    let mut expected = [Array::full(&g.shape, 0.0), Array::full(&[list.len() + 2, 11], 0.0)];
    for point in 0..rows {
        let along = |site: &Site, a: usize| {
            let beyond = (points[[point, a]] + 1.0) * 2.0 - site[1 + a] as f64;
            if linear { (1.0 - (beyond - 0.5).abs()).max(0.0) } else { f64::from((0.0..1.0).contains(&beyond)) }
        };
        let weights: Vec<f64> = list
            .iter()
            .map(|site| {
                (0..dimensions).map(|a| along(site, a)).product::<f64>() * f64::from(site[0] as f64 == samples[[point]])
            })
            .collect();
        let total: f64 = weights.iter().sum();
        for (row, c) in (0..list.len() * 11).map(|i| (i / 11, i % 11)).filter(|_| total > 0.0) {
            expected[0][[point, c]] += weights[row] / total * x[[row, c]];
            expected[1][[row, c]] += weights[row] / total * g[[point, c]];
        }
    }
    let (sites, points, samples) =
        (bench.sites(&list, 2, 2, &shape), bench.place(&points, DType::F32), bench.place(&samples, DType::I32));
    let (features, output) =
        (bench.place(&padded(&x, list.len() + 2, f64::NAN), dtype), bench.poisoned(&g.shape, dtype));
    let args = tenon_sparse_interpolate_args {
        sites: &*sites.raw,
        points: points.pointer(),
        batch_indices: samples.pointer(),
        features: features.pointer(),
        output: output.pointer(),
        report: bench.report.pointer(),
        origin: -1.0,
        scale: 2.0,
        method: if linear { TENON_SPARSE_INTERPOLATE_LINEAR } else { TENON_SPARSE_INTERPOLATE_NEAREST },
        ..Growable::new()
    };
    bench.runner.run(tenon_sparse_interpolate_forward_workspace, tenon_sparse_interpolate_forward, &args).unwrap();
    output.read().assert_close(&expected[0], precision.tolerance(), &format!("seed {seed}"));
    output.write(&g);
    bench.runner.run(tenon_sparse_interpolate_backward_workspace, tenon_sparse_interpolate_backward, &args).unwrap();
    features.read().assert_close(&expected[1], precision.tolerance(), &format!("seed {seed}, backward"));
    bench.check().unwrap();
    let without_points = tenon_sparse_interpolate_args { points: null(), ..args };
    bench
        .runner
        .run(tenon_sparse_interpolate_forward_workspace, tenon_sparse_interpolate_forward, &without_points)
        .unwrap_err()
        .assert_is(INVALID, "points is null");
}

fn interpolation_matches_the_formula(device: Device) {
    seeds(20).for_each(|seed| check_interpolation(device, seed, if seed % 8 < 2 { 120_000 } else { 200 }));
}
