//! Sampling at points, and its gradients.

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats, Real};
use tenon_core::{DType, Exec, Layout, Region, Result, Tensor, Workspace};

use crate::check::{Sample, SampleBackward};

/// Channels that are blended at once, and those whose gradient one task sums.
const RUN: usize = 64;
const SUMMED_RUN: usize = 8;
const TASK_POINTS: usize = 64;

/// A pixel that a sample reads.
#[derive(Clone, Copy)]
struct Corner<R> {
    y: usize,
    x: usize,
    weight: R,
    /// Of the weight, along x and y.
    slopes: [R; 2],
}

/// A point, as its pixel and its fraction along x and y.
#[derive(Clone, Copy)]
struct Point<R>([(i64, R); 2]);

impl<R: Real> Point<R> {
    /// 0, or NaN for a point that is not a number.
    fn blank(&self) -> R {
        (self.0[0].1 + self.0[1].1) * R::ZERO
    }
}

impl Sample {
    #[inline(always)]
    fn point<R: Real>(&self, image: usize, index: usize) -> Point<R> {
        const FAR: i64 = 1 << 60;
        Point([0, 1].map(|axis| {
            let at = self.points.offset([image, index, axis]);
            match self.points.dtype {
                DType::I32 => (Cells::<i32>::new(&self.points).get(at).into(), R::ZERO),
                DType::I64 => (Cells::<i64>::new(&self.points).get(at).clamp(-FAR, FAR), R::ZERO),
                _ => {
                    let value = Floats::new(&self.points).get::<f64>(at).clamp(-FAR as f64, FAR as f64);
                    (value.floor() as i64, R::from_f64(value - value.floor()))
                }
            }
        }))
    }

    fn taps(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let [height, width] = self.patch;
        (0..height * width).map(move |tap| [tap / width, tap % width])
    }

    /// Those that are inside the image.
    #[inline(always)]
    fn corners<R: Real>(&self, point: Point<R>, tap: [usize; 2]) -> impl Iterator<Item = Corner<R>> {
        (0..if self.is_bilinear() { 4 } else { 1 }).filter_map(move |corner| {
            let along = |axis: usize| {
                let ((pixel, fraction), far) = (point.0[axis], corner >> axis & 1);
                let at = (pixel + far + tap[1 - axis] as i64 - (self.patch[1 - axis] as i64 - 1) / 2) as usize;
                (at < self.input.shape()[3 - axis])
                    .then(|| if far == 1 { (at, fraction, R::ONE) } else { (at, R::ONE - fraction, -R::ONE) })
            };
            let ((x, across, x_sign), (y, down, y_sign)) = (along(0)?, along(1)?);
            Some(Corner { y, x, weight: across * down, slopes: [x_sign * down, y_sign * across] })
        })
    }

    fn for_each_point(&self, exec: &Exec, work: impl Fn(usize, usize) + Sync) -> Result<()> {
        let count = self.points.shape()[1];
        let all = self.points.shape()[0] * count;
        exec.threads.for_work(16 * self.output.count()).for_each((0..all).step_by(TASK_POINTS), |first| {
            (first..all.min(first + TASK_POINTS)).for_each(|point| work(point / count, point % count));
        })
    }

    fn forward<R: Real>(&self, exec: &Exec) -> Result<()> {
        let (input, output, channels) = (Floats::new(&self.input), Floats::new(&self.output), self.input.shape()[1]);
        self.for_each_point(exec, |image, index| {
            let (point, mut values) = (self.point::<R>(image, index), [R::ZERO; RUN]);
            for tap in self.taps() {
                for first in (0..channels).step_by(RUN) {
                    let (mut sums, count) = ([point.blank(); RUN], RUN.min(channels - first));
                    for corner in self.corners(point, tap) {
                        input.read(
                            self.input.offset([image, first, corner.y, corner.x]),
                            self.input.strides()[1],
                            &mut values[..count],
                        );
                        sums.iter_mut().zip(&values[..count]).for_each(|(sum, &value)| *sum += corner.weight * value);
                    }
                    output.write(
                        self.output.offset([image, index, first, tap[0], tap[1]]),
                        self.output.strides()[2],
                        &sums[..count],
                    );
                }
            }
        })
    }

    fn point_gradient<R: Real>(&self, exec: &Exec, gradient: &Tensor) -> Result<()> {
        let (input, incoming) = (Floats::new(&self.input), Floats::new(&self.output));
        self.for_each_point(exec, |image, index| {
            let point = self.point::<R>(image, index);
            let mut slopes = [point.blank(); 2];
            for tap in self.taps().take_while(|_| !self.output.is_empty()) {
                for corner in self.corners(point, tap) {
                    let product = (0..self.input.shape()[1]).fold(R::ZERO, |sum, channel| {
                        sum + input.get::<R>(self.input.offset([image, channel, corner.y, corner.x]))
                            * incoming.get(self.output.offset([image, index, channel, tap[0], tap[1]]))
                    });
                    slopes = [0, 1].map(|axis| slopes[axis] + corner.slopes[axis] * product);
                }
            }
            Floats::new(gradient).write(gradient.offset([image, index]), gradient.strides()[2], &slopes);
        })
    }

    fn input_gradient<R: Real>(&self, exec: &Exec, gradient: &Tensor, scratch: &mut [R]) -> Result<()> {
        let [batch, channels, height, width] = self.input.sizes("")?;
        let (run, incoming, target) = (SUMMED_RUN.min(channels), Floats::new(&self.output), Floats::new(gradient));
        let runs = channels.div_ceil(run);
        exec.threads.for_each_with(scratch.chunks_exact_mut(height * width * run), 0..batch * runs, |sums, task| {
            let (image, first, mut values) = (task / runs, task % runs * run, [R::ZERO; SUMMED_RUN]);
            let values = &mut values[..run.min(channels - first)];
            sums.fill(R::ZERO);
            for index in 0..self.points.shape()[1] {
                let point = self.point::<R>(image, index);
                for tap in self.taps() {
                    incoming.read(
                        self.output.offset([image, index, first, tap[0], tap[1]]),
                        self.output.strides()[2],
                        values,
                    );
                    for Corner { y, x, weight, .. } in self.corners(point, tap) {
                        sums[(y * width + x) * run..]
                            .iter_mut()
                            .zip(&*values)
                            .for_each(|(sum, &value)| *sum += weight * value);
                    }
                }
            }
            for (pixel, sums) in sums.chunks_exact(run).enumerate() {
                target.write(
                    gradient.offset([image, first, pixel / width, pixel % width]),
                    gradient.strides()[1],
                    &sums[..values.len()],
                );
            }
        })
    }
}

impl OnCpu for Sample {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, exec: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        match self.input.dtype {
            _ if self.output.is_empty() => Ok(()),
            DType::F64 => self.forward::<f64>(exec),
            _ => self.forward::<f32>(exec),
        }
    }
}

impl SampleBackward {
    fn gradients<R: Real>(&self, exec: &Exec, scratch: &mut [R]) -> Result<()> {
        self.grad_points.iter().try_for_each(|gradient| self.forward.point_gradient::<R>(exec, gradient))?;
        self.grad_input
            .iter()
            .filter(|gradient| !gradient.is_empty())
            .try_for_each(|gradient| self.forward.input_gradient(exec, gradient, scratch))
    }
}

impl OnCpu for SampleBackward {
    /// Each thread's sums.
    type Plan = Region;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Region> {
        let [batch, channels, height, width] = self.forward.input.sizes("")?;
        let threads = self.grad_input.map_or(0, |_| exec.threads.count().min(batch * channels.div_ceil(SUMMED_RUN)));
        layout.reserve(&[threads, height, width, SUMMED_RUN.min(channels), self.forward.input.dtype.sum_type().size()])
    }

    fn run(&self, exec: &Exec, scratch: &Region, workspace: &mut Workspace) -> Result<()> {
        match self.forward.input.dtype {
            DType::F64 => self.gradients::<f64>(exec, workspace.slices().take(*scratch)),
            _ => self.gradients::<f32>(exec, workspace.slices().take(*scratch)),
        }
    }
}
