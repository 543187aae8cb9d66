//! Each layer against float64, with every instruction set.

use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{Activation, Device, Exec};
use tenon_dense::rows::{layer_norm_gelu, rotate};
use tenon_dense::{Conv, Image, KEY_BLOCK, Keys, Linear, Rows};
use tenon_runtime::Context;
use tenon_testkit::Rng;

fn with_every_isa(test: impl Fn(&Exec)) {
    // SAFETY: nothing is lent, and the context outlives the `Exec`.
    unsafe {
        let context = Context::new(Device::Cpu, None).unwrap();
        let mut exec = context.lend(&Exec::read(&Growable::new()).unwrap()).unwrap();
        for isa in Isa::available() {
            exec.isa = isa;
            test(&exec);
        }
    }
}

fn noise(count: usize, scale: f32) -> Vec<f32> {
    let mut random = Rng::with_seed(count as u64);
    (0..count).map(|_| scale * (2.0 * random.f32() - 1.0)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Every element, to 1e-5 of the values' root mean square.
#[track_caller]
fn assert_close(got: &[f32], expected: &[f64]) {
    let size = (expected.iter().map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt();
    assert_eq!(got.len(), expected.len());
    for (at, (&got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((f64::from(got) - expected).abs() <= 1e-5 * size, "at {at}: {got}, not {expected}");
    }
}

fn image(exec: &Exec, sizes: [usize; 3]) -> Image {
    let values = noise(sizes.iter().product(), 1.0);
    Image::by_rows(exec, sizes, 0, |y, row, _| row.copy_from_slice(&values[y * row.len()..][..row.len()])).unwrap()
}

fn flat(image: &Image) -> Vec<f32> {
    (0..image.height).flat_map(|y| image.row(y)).copied().collect()
}

pub fn places([height, width, channels]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..height * width * channels).map(move |at| [at / channels / width, at / channels % width, at % channels])
}

#[test]
fn linear() {
    with_every_isa(|exec| {
        for [count, outputs, inputs] in [[1, 1, 1], [7, 33, 5], [13, 96, 600]] {
            let (x, weights, bias) = (noise(count * inputs, 1.0), noise(outputs * inputs, 1.0), noise(outputs, 1.0));
            let layer = Linear::new(exec.isa, [outputs, inputs], |o, i| weights[o * inputs + i], |o| bias[o]).unwrap();
            let mut sums = vec![f32::NAN; count * layer.pitch()];
            layer.apply(Rows::of(&x, inputs), &mut sums);
            let got: Vec<_> = sums.chunks(layer.pitch()).flat_map(|row| &row[..outputs]).copied().collect();
            let expected =
                |[_, r, o]: [usize; 3]| dot(&x[r * inputs..][..inputs], &weights[o * inputs..]) + f64::from(bias[o]);
            assert_close(&got, &places([1, count, outputs]).map(expected).collect::<Vec<_>>());
        }
    });
}

#[test]
fn convolution_with_a_residual_and_selu() {
    with_every_isa(|exec| {
        for [width, step, outputs, inputs, kernel] in
            [[1, 1, 18, 5, 3], [64, 32, 1, 4, 3], [416, 32, 4, 8, 3], [101, 1, 32, 3, 3], [12, 4, 3, 7, 1]]
        {
            let (x, residual) = (image(exec, [5, width, inputs]), image(exec, [5, width, outputs]));
            let (weights, bias) = (noise(outputs * inputs * kernel * kernel, 0.5), noise(outputs, 1.0));
            let conv = Conv::new(exec.isa, [outputs, inputs, kernel], &weights, &bias, step).unwrap();
            let expected = |[y, column, o]: [usize; 3]| {
                let mut sum = f64::from(bias[o]) + f64::from(residual.pixel(y, column)[o]);
                for ([c, i, j], &weight) in
                    places([inputs, kernel, kernel]).zip(&weights[o * inputs * kernel * kernel..])
                {
                    let (y, column) = ((y + i).wrapping_sub(kernel / 2), (column + j).wrapping_sub(kernel / 2));
                    if y < x.height && column < width {
                        sum += f64::from(weight) * f64::from(x.pixel(y, column)[c]);
                    }
                }
                1.0507009873554805 * if sum < 0.0 { 1.6732632423543772 * sum.exp_m1() } else { sum }
            };
            let got = conv.apply(exec, &x, Some(&residual), Activation::Selu).unwrap();
            assert_close(&flat(&got), &places([5, width, outputs]).map(expected).collect::<Vec<_>>());
        }
    });
}

#[test]
fn pooling() {
    with_every_isa(|exec| {
        let x = image(exec, [8, 12, 3]);
        let mean = |[y, column, c]: [usize; 3]| {
            places([4, 4, 1]).map(|[i, j, _]| f64::from(x.pixel(4 * y + i, 4 * column + j)[c]) / 16.0).sum()
        };
        assert_close(&flat(&x.pooled(exec, 4).unwrap()), &places([2, 3, 3]).map(mean).collect::<Vec<_>>());
    });
}

#[test]
fn attention() {
    with_every_isa(|exec| {
        for ([count, asked, heads, width], scale) in
            [([1, 1, 1, 32], 1.0), ([97, 7, 4, 64], 0.3), ([900, 13, 2, 32], 1.5)]
        {
            let all = heads * width;
            let (queries, rows) = (noise(asked * all, scale), noise(2 * count * all, scale));
            let mut keys = Keys::new(exec, count, [heads, width], true).unwrap();
            for (block, rows) in keys.blocks().zip(rows.chunks(KEY_BLOCK * 2 * all)) {
                block.fill(Rows::of(rows, 2 * all), Some(Rows::of(rows, 2 * all).from_column(all)));
            }
            let (mut got, mut scratch) = (vec![f32::NAN; asked * all], vec![f32::NAN; asked * Keys::SCRATCH]);
            keys.attend(Rows::of(&queries, all), &mut got, &mut scratch);
            let expected = |[query, head, c]: [usize; 3]| {
                let query = &queries[query * all + head * width..][..width];
                let terms = rows
                    .chunks(2 * all)
                    .map(|row| &row[head * width..])
                    .map(|row| (dot(query, row).exp(), row[all + c]));
                let (total, sum) = terms.fold((0.0, 0.0), |(total, sum), (w, v)| (total + w, sum + w * f64::from(v)));
                sum / total
            };
            assert_close(&got, &places([asked, heads, width]).map(expected).collect::<Vec<_>>());
        }
    });
}

#[test]
fn layer_norm_and_gelu() {
    with_every_isa(|exec| {
        let (x, scale, shift) = (noise(3 * 70, 50.0), noise(70, 5.0), noise(71, 1.0));
        let mut got = x.clone();
        layer_norm_gelu(exec.isa, &mut got, &scale, &shift);
        let expected = |[_, r, c]: [usize; 3]| {
            let row = &x[r * 70..][..70];
            let mean = dot(row, &[1.0; 70]) / 70.0;
            let normal = (f64::from(row[c]) - mean) / (dot(row, row) / 70.0 - mean * mean + 1e-5).sqrt();
            let value = normal * f64::from(scale[c]) + f64::from(shift[c]);
            value / 2.0 * (1.0 + libm::erf(value / 2f64.sqrt()))
        };
        assert_close(&got, &places([1, 3, 70]).map(expected).collect::<Vec<_>>());
    });
}

#[test]
fn every_head_is_turned_alike() {
    let mut values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
    rotate(&mut values, &[0.0, 1.0, -1.0, 0.0]);
    assert_eq!(values, [-2.0, 1.0, -3.0, -4.0, -6.0, 5.0, -7.0, -8.0]);
}
