//! Neighbours and matches against a full sort. Small whole numbers make distances exact, and ties common.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_distance::ffi::*;
use tenon_testkit::distance::{Metric, hard_rows};
use tenon_testkit::{Arrangement, Array, Placed, Rng, Runner, on_both_devices, seeds};

use crate::matrix::{EDGES, assert_distance};

on_both_devices!(neighbours_match_a_full_sort, screening_loses_no_neighbour, matches_match_a_full_sort);

/// The k nearest of the rows that `allowed` lets through, as (distance, index).
pub fn sorted(
    metric: Metric,
    query: &[f64],
    points: &[f64],
    k: usize,
    allowed: impl Fn(usize) -> bool,
) -> Vec<(f64, f64)> {
    let all = points.chunks(query.len()).enumerate().filter(|(index, _)| allowed(*index));
    let mut all: Vec<_> = all.map(|(index, point)| (metric.between(query, point), index as f64)).collect();
    // Rounding hides the reference's own last bits, which would break ties.
    all.sort_by(|a, b| (a.0 as f32).total_cmp(&(b.0 as f32)));
    all.into_iter().chain(std::iter::repeat((f64::INFINITY, -1.0))).take(k).collect()
}

struct Scene {
    metric: Metric,
    dtype: DType,
    width: usize,
    arrays: [Array; 2],
    counts: [usize; 2],
    placed: [Placed; 2],
    placed_counts: [Placed; 2],
    device: Device,
    arrangement: Arrangement,
}

impl Scene {
    /// Rows past the counts are NaN, and so is one that counts.
    fn new(rng: &mut Rng, device: Device, counts: [usize; 2]) -> Self {
        let metric = rng
            .choice([
                Metric::Norm(2.0),
                Metric::Norm(1.0),
                Metric::Norm(f64::INFINITY),
                Metric::Squared,
                Metric::Norm(0.0),
                Metric::Hamming,
            ])
            .unwrap();
        let dtype = if metric == Metric::Hamming || rng.u8(0..6) == 0 {
            DType::U8
        } else {
            rng.choice([DType::F32, DType::F32, DType::F16]).unwrap()
        };
        // Sums of the squares of bytes are exact up to 258 columns.
        let (width, arrangement) = (rng.choice([3, 32, 37, 257]).unwrap(), rng.choice(Arrangement::ALL).unwrap());
        let arrays = counts.map(|count| {
            let shape = [count + rng.usize(0..2) * 140, width];
            let mut rows = hard_rows(rng, &shape, dtype, 0.0, &[]).map(f64::round);
            rows.values
                .iter_mut()
                .enumerate()
                .filter(|(i, _)| dtype != DType::U8 && (*i >= count * width || *i == 2 * width))
                .for_each(|(_, v)| *v = f64::NAN);
            rows
        });
        let placed = arrays.each_ref().map(|rows| Placed::new(rows, dtype, device, arrangement));
        let placed_counts =
            counts.map(|count| Placed::new(&Array::full(&[1], count as f64), DType::I32, device, arrangement));
        Self { metric, dtype, width, arrays, counts, placed, placed_counts, device, arrangement }
    }

    fn result(&self, shape: &[usize], dtype: DType) -> Placed {
        Placed::new(&Array::full(shape, -7.0), dtype, self.device, self.arrangement)
    }

    fn nearest(&self, side: usize, row: usize, k: usize, allowed: impl Fn(usize) -> bool) -> Vec<(f64, f64)> {
        let (query, others) =
            (&self.arrays[side].values[row * self.width..][..self.width], &self.arrays[1 - side].values);
        sorted(self.metric, query, others, k, |index| {
            row < self.counts[side] && index < self.counts[1 - side] && allowed(index)
        })
    }

    fn compare(&self, expected: &[(f64, f64)], distances: &Placed, indices: &Placed) {
        assert!(
            indices.read().values.iter().eq(expected.iter().map(|entry| &entry.1)),
            "other indices for {:?}, {}",
            self.metric,
            self.dtype
        );
        distances
            .read()
            .values
            .iter()
            .zip(expected)
            .for_each(|(&got, entry)| assert_distance(got, entry.0, self.metric, DType::F32));
    }
}

fn check_neighbours(rng: &mut Rng, device: Device, counts: [usize; 2], k: usize) {
    let scene = Scene::new(rng, device, counts);
    let (rows, (metric, p)) = (scene.arrays[0].shape[0], scene.metric.to_abi());
    let (distances, indices) =
        (scene.result(&[rows, k], DType::F32), scene.result(&[rows, k], rng.choice([DType::I32, DType::I64]).unwrap()));
    let ([queries, points], [query_count, point_count]) =
        (scene.placed.each_ref().map(Placed::pointer), scene.placed_counts.each_ref().map(Placed::pointer));
    let args = tenon_distance_knn_args {
        queries,
        points,
        query_count,
        point_count,
        distances: distances.pointer(),
        indices: indices.pointer(),
        metric,
        p,
        ..Growable::new()
    };
    Runner::new(device, 0).run(tenon_distance_knn_workspace, tenon_distance_knn, &args).unwrap();
    scene.compare(
        &(0..rows).flat_map(|row| scene.nearest(0, row, k, |_| true)).collect::<Vec<_>>(),
        &distances,
        &indices,
    );
}

fn neighbours_match_a_full_sort(device: Device) {
    for seed in seeds(48) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let counts = if seed % 8 == 0 {
            [3, 50_000]
        } else {
            [rng.choice(EDGES).unwrap(), rng.choice(EDGES).unwrap() * rng.usize(1..4)]
        };
        check_neighbours(rng, device, counts, [1, 2, 5, 33, 128, 129, 400][seed as usize % 7]);
    }
}

/// Rows that products cannot tell apart: copies, clusters far from the origin, and a NaN.
fn check_screening(seed: u64, device: Device, counts: [usize; 2]) {
    let (rng, metric) =
        (&mut Rng::with_seed(seed), [Metric::Norm(2.0), Metric::Squared, Metric::Cosine][seed as usize % 3]);
    let (width, k) = (rng.choice([32, 70, 128]).unwrap(), rng.choice([1, 2, 2, 7]).unwrap());
    let spread = if metric == Metric::Cosine { 0.0 } else { [0.0, 0.0, 3.0, 1000.0][seed as usize % 4] };
    let queries = hard_rows(rng, &[counts[0], width], DType::F32, spread, &[]);
    let mut points = hard_rows(rng, &[counts[1], width], DType::F32, spread, &queries.values);
    if seed.is_multiple_of(5) {
        points[[9, 1]] = f64::NAN;
    }
    let (code, p) = metric.to_abi();
    let place = |array: &Array, dtype| Placed::new(array, dtype, device, Arrangement::Contiguous);
    let placed = [&queries, &points].map(|rows| place(rows, DType::F32));
    let [distances, indices] = [DType::F32, DType::I32].map(|dtype| place(&Array::full(&[counts[0], k], -7.0), dtype));
    let args = tenon_distance_knn_args {
        queries: placed[0].pointer(),
        points: placed[1].pointer(),
        distances: distances.pointer(),
        indices: indices.pointer(),
        metric: code,
        p,
        ..Growable::new()
    };
    Runner::new(device, 0).run(tenon_distance_knn_workspace, tenon_distance_knn, &args).unwrap();
    let (distances, indices) = (distances.read(), indices.read());
    for (row, query) in queries.values.chunks(width).enumerate() {
        for (place, (expected, _)) in sorted(metric, query, &points.values, k, |_| true).into_iter().enumerate() {
            let found = |place| (distances[[row, place]], indices[[row, place]]);
            let point = &points.values[found(place).1 as usize * width..][..width];
            assert_distance(found(place).0, expected, metric, DType::F32);
            assert_distance(found(place).0, metric.between(query, point), metric, DType::F32);
            assert!(place == 0 || found(place - 1) < found(place), "seed {seed}, row {row}");
        }
    }
}

fn screening_loses_no_neighbour(device: Device) {
    for seed in seeds(24) {
        check_screening(seed, device, [[200, 1500], [70, 9001], [7, 3000], [130, 300], [300, 4200]][seed as usize % 5]);
    }
}

fn check_matches(rng: &mut Rng, device: Device, counts: [usize; 2]) {
    let scene = Scene::new(rng, device, counts);
    let (rows, (metric, p), windowed, mutual) =
        (scene.arrays[0].shape[0], scene.metric.to_abi(), rng.bool(), rng.bool());
    let positions = scene.arrays.each_ref().map(|rows| Array::from_fn(&[rows.shape[0], 2], |_| rng.u8(0..40).into()));
    let near = |i: usize, j: usize| {
        !windowed || (0..2).all(|axis| (positions[0][[i, axis]] - positions[1][[j, axis]]).abs() <= 4.0)
    };
    let expected: Vec<_> = (0..rows).flat_map(|row| scene.nearest(0, row, 2, |j| near(row, j))).collect();
    // Neither limit is one that a distance, or a ratio of two, can equal.
    let (ratio, max_distance) = (
        rng.choice([0.0, 0.9512]).unwrap(),
        expected.first().map(|best| best.0 * 1.0001).filter(|limit| !limit.is_nan() && rng.bool()),
    );

    let placed_positions =
        positions.each_ref().map(|array| windowed.then(|| Placed::new(array, DType::F32, device, scene.arrangement)));
    let (matches, distances, indices) =
        (scene.result(&[rows], DType::I32), scene.result(&[rows, 2], DType::F32), scene.result(&[rows, 2], DType::I64));
    let args = tenon_distance_match_args {
        a: scene.placed[0].pointer(),
        b: scene.placed[1].pointer(),
        count_a: scene.placed_counts[0].pointer(),
        count_b: scene.placed_counts[1].pointer(),
        positions_a: Placed::optional(&placed_positions[0]),
        positions_b: Placed::optional(&placed_positions[1]),
        matches: matches.pointer(),
        distances: distances.pointer(),
        indices: indices.pointer(),
        radius: 4.0,
        ratio,
        max_distance: max_distance.unwrap_or(0.0),
        flags: u32::from(mutual) * TENON_DISTANCE_MATCH_MUTUAL
            + u32::from(max_distance.is_some()) * TENON_DISTANCE_MATCH_MAX_DISTANCE,
        metric,
        p,
        ..Growable::new()
    };
    Runner::new(device, 0).run(tenon_distance_match_workspace, tenon_distance_match, &args).unwrap();
    scene.compare(&expected, &distances, &indices);
    for (row, (found, got)) in expected.chunks(2).zip(matches.read().values).enumerate() {
        let ((best, point), second) = (found[0], found[1].0);
        let passes = point >= 0.0
            && best <= max_distance.unwrap_or(f64::INFINITY)
            && (ratio == 0.0 || second.is_nan() || best < ratio * second)
            && (!mutual || scene.nearest(1, point as usize, 1, |i| near(i, point as usize))[0].1 == row as f64);
        assert_eq!(got, if passes { point } else { -1.0 }, "row {row}");
    }
}

fn matches_match_a_full_sort(device: Device) {
    for seed in seeds(48) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let counts = [(); 2].map(|()| rng.choice(EDGES).unwrap());
        check_matches(rng, device, counts);
    }
}

/// Short enough for racecheck.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_runs_once() {
    let (device, rng) = (Device::Cuda(0), &mut Rng::with_seed(0));
    for (index, metric) in Metric::FLOAT.into_iter().take(8).enumerate() {
        let (dtype, width) = if index == 5 { (DType::F64, 5) } else { (DType::F32, [40, 3][index % 2]) };
        let [a, b] = [9, 40].map(|rows| hard_rows(rng, &[1, 1, rows, width], dtype, 0.0, &[]));
        crate::matrix::check(device, metric, dtype, [&a, &b], Arrangement::Contiguous, true);
    }
    check_neighbours(rng, device, [5, 300], 3);
    check_matches(rng, device, [5, 20]);
    [[64, 1000], [3, 600]].into_iter().for_each(|counts| check_screening(0, device, counts));
    let [a, b] = [64, 200].map(|rows| hard_rows(rng, &[1, 1, rows, 160], DType::F32, 0.0, &[]));
    crate::matrix::check(device, Metric::Norm(2.0), DType::F32, [&a, &b], Arrangement::Contiguous, true);
}
