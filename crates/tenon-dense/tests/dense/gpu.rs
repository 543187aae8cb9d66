//! Each layer on a GPU against float64, in both types.

use tenon_core::{DType, Device};
use tenon_cuda::Gpu;
use tenon_dense::cuda::{AttentionBlock, Finish, Layer, Pass, Rotation, Route, Rows};
use tenon_testkit::{Array, Host, Precision, Rng};

use crate::cpu::places;

struct Bench<'a> {
    host: &'a Host,
    pass: Pass<'a>,
    precision: Precision,
    rng: Rng,
}

fn in_both_types(test: impl Fn(&mut Bench)) {
    let host = &Host::new(Device::Cuda(0));
    for precision in [Precision::F32, Precision::F16] {
        Gpu::with(0, &host.queue.exec, |gpu| {
            test(&mut Bench { host, pass: Pass { gpu, queue: &host.queue }, precision, rng: Rng::with_seed(0) });
            Ok(())
        })
        .unwrap();
    }
}

impl Bench<'_> {
    fn normal(&mut self, shape: &[usize], deviation: f64) -> Array {
        Array::normal(&mut self.rng, shape, deviation, self.precision.dtype())
    }

    fn upload(&self, array: &Array, dtype: DType) -> tenon_runtime::Array {
        let bytes: Vec<_> = array
            .values
            .iter()
            .flat_map(|&it| tenon_testkit::encode(dtype, it).into_iter().take(dtype.size()))
            .collect();
        self.host.queue.upload(dtype, &array.shape, &bytes).unwrap()
    }

    fn rows(&self, array: &Array) -> Rows {
        let (dtype, queue) = (self.precision.dtype(), &self.host.queue);
        let rows = Rows::new(queue, dtype, [array.shape[0], array.shape[1]], array.shape[2]).unwrap();
        // SAFETY: the source is reused only in the queue's order.
        unsafe { queue.overwrite(&rows.memory(), self.upload(array, dtype).tensor()) }.unwrap();
        rows
    }

    /// `weights` are [outputs, inputs, taps].
    fn layer(&self, weights: &Array, bias: &Array) -> Layer {
        let sizes = [weights.shape[0], weights.shape[1], weights.shape[2].isqrt()];
        let weight = |output, input, tap| weights[[output, input, tap]] as f32;
        Layer::new(&self.host.queue, self.precision.dtype(), sizes, weight, |output| bias[[output]] as f32).unwrap()
    }

    #[track_caller]
    fn check_routes(&self, layer: &Layer, input: &Rows, finish: Finish, expected: impl Fn([usize; 3]) -> f64) {
        for route in Route::all(layer, input.dtype(), &self.pass.gpu.limits()) {
            println!("{route:?}, {:?} by {}", input.sizes, layer.outputs);
            let got = self.rows(&Array::full(&[input.sizes[0], input.sizes[1], layer.outputs], UNTOUCHED));
            layer.apply_by(route, self.pass, input, finish, &got).unwrap();
            self.check(&got, &expected);
        }
    }

    /// `expected` takes a segment or a line, a row and a channel.
    #[track_caller]
    fn check(&self, got: &Rows, expected: impl Fn([usize; 3]) -> f64) {
        let values = places([got.sizes[0], got.sizes[1], got.channels]).map(expected).collect();
        let got = self.host.read(got.memory().tensor());
        let expected = Array { shape: got.shape.clone(), values };
        got.assert_close(&expected, self.precision.tolerance(), &format!("{:?}", self.precision));
    }
}

const CAPACITY: usize = 896;
const UNTOUCHED: f64 = 7.0;

/// Two segments, whose rows past the counts are NaN.
fn counted(bench: &mut Bench, counts: [usize; 2], channels: usize, deviation: f64) -> Array {
    let mut values = bench.normal(&[2, CAPACITY, channels], deviation);
    for at in places([2, CAPACITY, channels]).filter(|&[side, row, _]| row >= counts[side]) {
        values[at] = f64::NAN;
    }
    values
}

fn upload_counts(bench: &Bench, counts: [usize; 2]) -> tenon_runtime::Array {
    bench.upload(&Array::from_fn(&[2], |side| counts[side] as f64), DType::I32)
}

fn convolution(bench: &mut Bench) {
    for [height, width, outputs, inputs, kernel] in [
        [1, 1, 24, 8, 3],
        [5, 61, 8, 8, 3],
        [9, 16, 16, 40, 3],
        [70, 1, 136, 16, 3],
        [1, 70, 64, 4096, 1],
        [3, 50, 200, 72, 1],
    ] {
        let (x, residual) = (bench.normal(&[height, width, inputs], 1.0), bench.normal(&[height, width, outputs], 1.0));
        let (weights, bias) = (
            bench.normal(&[outputs, inputs, kernel * kernel], (inputs as f64).sqrt().recip()),
            bench.normal(&[outputs], 1.0),
        );
        let finish = Finish { residual: Some(&bench.rows(&residual)), limit: 2.0, ..Finish::SELU };
        bench.check_routes(&bench.layer(&weights, &bias), &bench.rows(&x), finish, |[y, column, output]| {
            let term = |[input, i, j]: [usize; 3]| {
                let (y, column) = ((y + i).wrapping_sub(kernel / 2), (column + j).wrapping_sub(kernel / 2));
                if y < height && column < width {
                    weights[[output, input, i * kernel + j]] * x[[y, column, input]]
                } else {
                    0.0
                }
            };
            let sum = (places([inputs, kernel, kernel]).map(term).sum::<f64>() + bias[[output]]).clamp(-2.0, 2.0)
                + residual[[y, column, output]];
            1.0507009873554805 * if sum < 0.0 { 1.6732632423543772 * sum.exp_m1() } else { sum }
        });
    }
}

fn rotary_encoding(bench: &mut Bench) {
    let counts = [129, 3];
    let (x, on_device) = (counted(bench, counts, 64, 1.0), upload_counts(bench, counts));
    let (weights, bias, turns) =
        (bench.normal(&[192, 64, 1], 0.1), bench.normal(&[192], 1.0), bench.normal(&[2, CAPACITY, 32], 1.0));
    let origins = bench.upload(&Array::from_fn(&[2, CAPACITY], |at| (CAPACITY - 1 - at % CAPACITY) as f64), DType::I32);
    let rotation = Some(Rotation { turns: &bench.upload(&turns, DType::F32), origins: &origins, outputs: 128 });
    let (input, finish) = (bench.rows(&x).counted(on_device.address()), Finish { rotation, ..Finish::PLAIN });
    bench.check_routes(&bench.layer(&weights, &bias), &input, finish, |[side, row, output]| {
        let sum = |output: usize| {
            (0..64).map(|input| weights[[output, input, 0]] * x[[side, row, input]]).sum::<f64>() + bias[[output]]
        };
        let [cosine, sine] = [0, 1].map(|part| turns[[side, CAPACITY - 1 - row, output % 32 / 2 * 2 + part]]);
        match output {
            _ if row >= counts[side] => UNTOUCHED,
            128.. => sum(output),
            _ => sum(output) * cosine + sum(output ^ 1) * if output % 2 == 0 { -sine } else { sine },
        }
    });
}

fn attention(bench: &mut Bench) {
    let cases = [([1, 512], 32, true, 0.5), ([97, 65], 64, false, 0.3), ([33, 830], 64, true, 0.8)];
    let (dtype, limits) = (bench.precision.dtype(), bench.pass.gpu.limits());
    let blocks =
        |case: ([usize; 2], usize, bool, f64)| AttentionBlock::all(dtype, case.1, &limits).map(move |it| (it, case));
    for (block, (counts, head, crosses, deviation)) in cases.into_iter().flat_map(blocks) {
        let (x, on_device, width) =
            (counted(bench, counts, 6 * head, deviation), upload_counts(bench, counts), 2 * head);
        let (all, got) =
            (bench.rows(&x).counted(on_device.address()), bench.rows(&Array::full(&[2, CAPACITY, width], 0.0)));
        let [queries, keys, values] = [0, 1, 2].map(|part| all.part(part * width..(part + 1) * width));
        bench.pass.attend_with(block, [&queries, &keys, &values, &got], head, crosses).unwrap();
        let weights_of = |[side, row, first]: [usize; 3]| -> Vec<f64> {
            let (source, first) = (side ^ usize::from(crosses), first * head);
            let similarity =
                |key| (first..first + head).map(|c| x[[side, row, c]] * x[[source, key, width + c]]).sum::<f64>();
            (0..counts[source]).filter(|_| row < counts[side]).map(|key| similarity(key).exp()).collect()
        };
        let weights: Vec<_> = places([2, CAPACITY, 2]).map(weights_of).collect();
        bench.check(&got, |[side, row, channel]| {
            let own = &weights[(side * CAPACITY + row) * 2 + channel / head];
            let total: f64 = own.iter().sum();
            let value = |key| x[[side ^ usize::from(crosses), key, 2 * width + channel]];
            own.iter().enumerate().map(|(key, weight)| weight / total * value(key)).sum()
        });
    }
}

fn layer_norm_and_pooling(bench: &mut Bench) {
    let (x, [scale, shift]) = (bench.normal(&[4, 12, 264], 50.0), [(); 2].map(|()| bench.normal(&[264], 1.0)));
    let rows = bench.rows(&x);
    let pooled = bench.pass.pooled(&rows, 4).unwrap();
    bench.check(&pooled, |[y, column, c]| {
        places([4, 4, 1]).map(|[i, j, _]| x[[4 * y + i, 4 * column + j, c]] / 16.0).sum()
    });
    bench.pass.layer_norm_gelu(&rows, &bench.upload(&scale, DType::F32), &bench.upload(&shift, DType::F32)).unwrap();
    bench.check(&rows, |[y, column, c]| {
        let moment = |power| (0..264).map(|c| x[[y, column, c]].powi(power)).sum::<f64>() / 264.0;
        let value =
            (x[[y, column, c]] - moment(1)) / (moment(2) - moment(1).powi(2) + 1e-5).sqrt() * scale[[c]] + shift[[c]];
        value / 2.0 * (1.0 + libm::erf(value / 2f64.sqrt()))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_matches_float64() {
    [convolution, rotary_encoding, attention, layer_norm_and_pooling].into_iter().for_each(in_both_types);
}
