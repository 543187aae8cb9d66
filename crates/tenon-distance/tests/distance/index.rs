//! An index on a GPU against one on the CPU, to the bit. `tests/python/test_index.py` checks that against brute force.

use std::ptr::null_mut;

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_distance::ffi::*;
use tenon_testkit::{Arrangement, Array, Host, Placed, Rng, seeds};

pub const CLOUD_KINDS: u64 = 6;

/// All NaN are alike.
pub fn bits(values: &[f64]) -> Vec<u64> {
    values.iter().map(|&value| if value.is_nan() { f64::NAN } else { value }.to_bits()).collect()
}

/// Uniform, on a lattice, of very uneven density, in UTM, mostly at the origin, or of every magnitude; with a few strays.
pub fn cloud(rng: &mut Rng, kind: u64, shape: &[usize], dtype: DType) -> Array {
    let mut points = Array::from_fn(shape, |_| 2.0 * rng.f64() - 1.0);
    for point in points.values.chunks_mut(shape[shape.len() - 1]) {
        let draw = rng.f64();
        for place in point.iter_mut() {
            *place = match kind % CLOUD_KINDS {
                0 => *place,
                1 => (*place * 4.0).round(),
                2 => *place * 10f64.powf(4.0 * draw - 2.0),
                3 => *place * 30.0 + 5.4e6,
                4 => *place * f64::from(draw < 0.3),
                _ => *place * 10f64.powi((50.0 * draw) as i32 - 25),
            };
        }
        point[0] = [f64::NAN, f64::INFINITY, -1e9].get(rng.usize(..200)).copied().unwrap_or(point[0]);
    }
    points.rounded(dtype)
}

/// Everything that an index answers while its points come and go.
fn life(device: Device, seed: u64) -> Vec<Vec<u64>> {
    let (rng, host, mut answers) = (&mut Rng::with_seed(seed), Host::new(device), Vec::new());
    let (dtype, clouds) = ([DType::F32, DType::F64][(seed / CLOUD_KINDS % 2) as usize], rng.choice([1, 1, 3]).unwrap());
    let (dimensions, arrangement) = (rng.usize(2..4), rng.choice(Arrangement::ALL).unwrap());
    let rows = |rng: &mut Rng, sizes: &[usize]| {
        let rows = *rng.choice(sizes).unwrap();
        let (values, counts) = (
            cloud(rng, seed, &[clouds, rows, dimensions], dtype),
            Array::from_fn(&[clouds], |_| rng.usize(..=2 * rows) as f64),
        );
        (
            Placed::new(&values, dtype, device, arrangement),
            Placed::new(&counts, DType::I32, device, arrangement),
            values,
        )
    };
    let ((points, count, _), mut index) = (rows(rng, &[0, 1, 33, 1025, 2500]), null_mut());
    let args = tenon_distance_index_create_args {
        points: points.pointer(),
        count: count.pointer(),
        index: &mut index,
        ..Growable::new()
    };
    host.call(tenon_distance_index_create, &args).unwrap();
    for _ in 0..3 {
        let ((queries, count, values), k) = (rows(rng, &[0, 30, 30]), rng.choice([0, 1, 5, 32, 33, 300]).unwrap());
        let (queries, count, radius) =
            (queries.pointer(), count.pointer(), rng.choice([-0.0, 0.3, 2.0, f64::INFINITY]).unwrap());
        let mut made = [null_mut(); 6];
        let [distances, indices, offsets, near_distances, near_indices, points] =
            made.each_mut().map(std::ptr::from_mut);
        let flags = u64::from(rng.bool()) * TENON_DISTANCE_INDEX_RADIUS;
        let args = tenon_distance_index_knn_args {
            index,
            queries,
            count,
            k,
            radius,
            flags,
            distances,
            indices,
            ..Growable::new()
        };
        host.call(tenon_distance_index_knn, &args).unwrap();
        let (distances, indices) = (near_distances, near_indices);
        let args = tenon_distance_index_within_args {
            index,
            queries,
            count,
            radius,
            offsets,
            distances,
            indices,
            ..Growable::new()
        };
        host.call(tenon_distance_index_within, &args).unwrap();
        let wanted = Placed::new(
            &Array::from_fn(&[clouds, 3000], |at| (at % 3000) as f64 - 1.0),
            DType::I64,
            device,
            Arrangement::Contiguous,
        );
        let args = tenon_distance_index_points_args { index, indices: wanted.pointer(), points, ..Growable::new() };
        host.call(tenon_distance_index_points, &args).unwrap();
        answers.extend(made.map(|array| bits(&host.take(array).values)));

        let (mut removed, mut size) = (-1, -1);
        let corner = values.values.last().copied().filter(|place| place.is_finite()).unwrap_or(0.0);
        let (lower, upper, flags) = ([corner; 3], [f64::INFINITY; 3], rng.u64(..4));
        let args =
            tenon_distance_index_remove_args { index, lower, upper, flags, removed: &mut removed, ..Growable::new() };
        host.call(tenon_distance_index_remove, &args).unwrap();
        for _ in 0..rng.usize(..3) {
            let (points, count, _) = rows(rng, &[0, 7, 600]);
            let args = tenon_distance_index_add_args {
                index,
                points: points.pointer(),
                count: count.pointer(),
                ..Growable::new()
            };
            host.call(tenon_distance_index_add, &args).unwrap();
        }
        host.call(
            tenon_distance_index_size,
            &tenon_distance_index_size_args { index, size: &mut size, ..Growable::new() },
        )
        .unwrap();
        answers.push(vec![removed as u64, size as u64]);
    }
    // SAFETY: it is not used again.
    unsafe { tenon_distance_index_destroy(index) };
    answers
}

fn compare(seed: u64) {
    for (at, (got, expected)) in life(Device::Cuda(0), seed).iter().zip(life(Device::Cpu, seed)).enumerate() {
        assert!(*got == expected, "seed {seed}, answer {at}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_answers_as_the_cpu_does() {
    seeds(8 * CLOUD_KINDS).for_each(compare);
}

/// Short enough for racecheck.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_of_an_index_runs_once() {
    (0..2).for_each(compare);
}
