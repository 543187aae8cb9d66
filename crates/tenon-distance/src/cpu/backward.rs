//! Gradients. A task owns some rows of a gradient, and adds up each one's terms in float64, in order.

use pulp::{Simd, WithSimd};
use tenon_core::OnCpu;
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use crate::check::{Axes, Backward, Gradient, Metric};
use crate::pack::cpu::{Packed, RowMajor, length, reserve_row_major};

impl OnCpu for Backward {
    /// With both packed sides, and one row of sums for each thread.
    type Plan = (Threads, [Region; 2], Region);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let threads = exec.threads.for_work(self.distances.tensor.count().saturating_mul(self.pairs.width() + 8));
        let sides = reserve_row_major(&self.pairs, layout)?;
        Ok((threads, sides, layout.reserve(&[threads.count(), self.sums_pitch(), size_of::<f64>()])?))
    }

    fn run(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        if self.pairs.real() == DType::F64 {
            self.run_as::<f64>(exec, plan, workspace)
        } else {
            self.run_as::<f32>(exec, plan, workspace)
        }
    }
}

/// About so many terms make a task.
const TASK_TERMS: usize = 1 << 14;

impl Backward {
    /// Whole cache lines, which threads do not fight over.
    fn sums_pitch(&self) -> usize {
        self.pairs.width().next_multiple_of(16)
    }

    fn run_as<R: Real>(&self, exec: &Exec, plan: &<Self as OnCpu>::Plan, workspace: &mut Workspace) -> Result<()> {
        let ((threads, regions, sums), mut slices) = (plan, workspace.slices());
        let (sides, sums) =
            (RowMajor::<R>::both(&self.pairs, threads, regions, &mut slices)?, slices.take::<f64>(*sums));
        let matrices = [&self.distances, &self.incoming].map(|matrix| Floats::new(&matrix.tensor));
        for gradient in self.wanted() {
            let (Gradient { side, result, kept, summed, .. }, width) = (&gradient, self.pairs.width());
            let others = self.pairs.sides[1 - side].rows();
            let (count, terms) = (kept.count() * result.rows(), summed.count().saturating_mul(others * width));
            let (step, axes) = (TASK_TERMS.div_ceil(terms.max(1)), [result.axes(), self.pairs.sides[*side].axes()]);
            threads.for_each_with(
                sums.chunks_exact_mut(self.sums_pitch()),
                (0..count).step_by(step),
                |sums, first| {
                    exec.isa.run(Row {
                        problem: self,
                        gradient: &gradient,
                        sides: sides.each_ref().map(RowMajor::get),
                        matrices,
                        axes: &axes,
                        others,
                        entry: first / result.rows(),
                        row: first % result.rows(),
                        count: step.min(count - first),
                        sums: &mut sums[..width],
                    });
                },
            )?;
        }
        Ok(())
    }
}

/// One row of a gradient, which moves on through `count` of them.
struct Row<'a, R> {
    problem: &'a Backward,
    gradient: &'a Gradient,
    sides: [Packed<'a, R>; 2],
    /// The distances and the incoming gradient.
    matrices: [Floats; 2],
    /// Of the result and of its side.
    axes: &'a [Axes; 2],
    /// The other side's rows.
    others: usize,
    entry: usize,
    row: usize,
    count: usize,
    sums: &'a mut [f64],
}

impl<R: Real> WithSimd for Row<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, _: S) {
        let result = &self.gradient.result;
        let (output, rows, [row_stride, stride]) = (Floats::new(&result.tensor), result.rows(), result.strides());
        for _ in 0..self.count {
            self.compute();
            output.write(self.axes[0].offsets(self.entry)[0] + self.row as isize * row_stride, stride, self.sums);
            (self.entry, self.row) = if self.row + 1 < rows { (self.entry, self.row + 1) } else { (self.entry + 1, 0) };
        }
    }
}

impl<R: Real> Row<'_, R> {
    #[inline(always)]
    fn compute(&mut self) {
        let signed = |size: f64, t: f64| if t == 0.0 { 0.0 } else { size * t.signum() };
        self.sums.fill(0.0);
        match self.problem.pairs.metric {
            Metric::NonZero | Metric::Hamming => {}
            Metric::Manhattan => self.add(|g, _| g, |w, _, t| signed(w, t)),
            Metric::Euclidean => self.add(|g, d| if d == 0.0 { 0.0 } else { g / d }, |w, _, t| w * t),
            Metric::Squared => self.add(|g, _| 2.0 * g, |w, _, t| w * t),
            Metric::Cosine => self.add(|g, _| g, |w, _, t| w * t),
            Metric::Chebyshev => self.add(
                |g, d| if d.is_nan() { d } else { g },
                |w, d, t| if R::from_f64(t.abs()).to_f64() < d { 0.0 } else { signed(w, t) },
            ),
            Metric::Power(p) => {
                self.add(|g, _| g, |w, d, t| if d == 0.0 { 0.0 } else { signed(w * (t.abs() / d).powf(p - 1.0), t) })
            }
        }
        let side = &self.gradient.side;
        if self.problem.pairs.metric == Metric::Cosine {
            // Only the part across the row turns it.
            let (source, unit) =
                (&self.problem.pairs.sides[*side], self.sides[*side].row(self.entry as isize, self.row));
            let (values, first) = (
                Floats::new(&source.tensor),
                self.axes[1].offsets(self.entry)[0] + self.row as isize * source.strides()[0],
            );
            let size =
                length((0..self.sums.len() as isize).map(|column| values.get(first + column * source.strides()[1])));
            let along: f64 = unit.clone().zip(self.sums.iter()).map(|(u, sum)| u * sum).sum();
            self.sums
                .iter_mut()
                .zip(unit)
                .for_each(|(sum, u)| *sum = if size == 0.0 { 0.0 } else { (*sum - along * u) / size });
        }
    }

    /// Adds `term(weight(incoming gradient, distance), distance, difference)` for every row of the other side.
    #[inline(always)]
    fn add(&mut self, weight: impl Fn(f64, f64) -> f64, term: impl Fn(f64, f64, f64) -> f64) {
        let (Gradient { side, kept, summed, strides, .. }, matrices) = (self.gradient, &self.matrices);
        let (own, base) = (self.sides[*side].plain_row(self.entry as isize, self.row), kept.offsets(self.entry));
        for offsets in (0..summed.count()).map(|entry| summed.offsets(entry)) {
            let others = self.sides[1 - side].rows(base[0] + offsets[0], &(0..self.others));
            for j in 0..self.others {
                let other = &others[j * own.len()..];
                let at = |m: usize| {
                    matrices[m].get(
                        base[1 + m] + offsets[1 + m] + self.row as isize * strides[m][0] + j as isize * strides[m][1],
                    )
                };
                let d = at(0);
                let w = weight(at(1), d);
                self.sums
                    .iter_mut()
                    .zip(own)
                    .zip(other)
                    .for_each(|((sum, x), y)| *sum += term(w, d, x.to_f64() - y.to_f64()));
            }
        }
    }
}
