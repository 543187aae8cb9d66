//! Gradients. A task owns one row of a gradient, and adds up its terms in float64, in order.

use pulp::{Simd, WithSimd};
use tenon_core::OnCpu;
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use crate::check::{Backward, Gradient, Metric};
use crate::pack::cpu::{Packed, length, reserve};

impl OnCpu for Backward {
    /// With both packed sides, and one row of sums for each thread.
    type Plan = (Threads, [Region; 3]);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let threads = exec.threads.for_work(self.distances.tensor.count().saturating_mul(self.pairs.width() + 8));
        let sides = [reserve(&self.pairs, 0, 1, layout)?, reserve(&self.pairs, 1, 1, layout)?];
        Ok((threads, [sides[0], sides[1], layout.reserve(&[threads.count(), self.pairs.width(), size_of::<f64>()])?]))
    }

    fn run(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        if self.pairs.real() == DType::F64 {
            self.run_as::<f64>(exec, plan, workspace)
        } else {
            self.run_as::<f32>(exec, plan, workspace)
        }
    }
}

impl Backward {
    fn run_as<R: Real>(
        &self,
        exec: &Exec,
        (threads, regions): &(Threads, [Region; 3]),
        workspace: &mut Workspace,
    ) -> Result<()> {
        let mut slices = workspace.slices();
        let mut side = |side: usize| Packed::<R>::new(&self.pairs, side, 1, threads, slices.take(regions[side]));
        let (sides, sums) = (&[side(0)?, side(1)?], slices.take::<f64>(regions[2]));
        for gradient in self.wanted() {
            let (rows, gradient) = (gradient.result.rows(), &gradient);
            threads.for_each_with(
                sums.chunks_exact_mut(self.pairs.width()),
                0..gradient.kept.count() * rows,
                |sums, index| {
                    exec.isa.run(Row { problem: self, gradient, sides, entry: index / rows, row: index % rows, sums });
                },
            )?;
        }
        Ok(())
    }
}

struct Row<'a, R> {
    problem: &'a Backward,
    gradient: &'a Gradient,
    sides: &'a [Packed<'a, R>; 2],
    entry: usize,
    row: usize,
    sums: &'a mut [f64],
}

impl<R: Real> WithSimd for Row<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, _: S) {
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
        let Gradient { side, result, .. } = self.gradient;
        let start =
            |rows: &crate::check::Rows| rows.axes().offsets(self.entry)[0] + self.row as isize * rows.strides()[0];
        if self.problem.pairs.metric == Metric::Cosine {
            // Only the part across the row turns it.
            let (source, unit) =
                (&self.problem.pairs.sides[*side], self.sides[*side].row(self.entry as isize, self.row));
            let (values, first) = (Floats::new(&source.tensor), start(source));
            let size =
                length((0..self.sums.len() as isize).map(|column| values.get(first + column * source.strides()[1])));
            let along: f64 = unit.clone().zip(self.sums.iter()).map(|(u, sum)| u * sum).sum();
            self.sums
                .iter_mut()
                .zip(unit)
                .for_each(|(sum, u)| *sum = if size == 0.0 { 0.0 } else { (*sum - along * u) / size });
        }
        Floats::new(&result.tensor).write(start(result), result.strides()[1], self.sums);
    }
}

impl<R: Real> Row<'_, R> {
    /// Adds `term(weight(incoming gradient, distance), distance, difference)` for every row of the other side.
    #[inline(always)]
    fn add(&mut self, weight: impl Fn(f64, f64) -> f64, term: impl Fn(f64, f64, f64) -> f64) {
        let (problem, Gradient { side, kept, summed, strides, .. }) = (self.problem, self.gradient);
        let (own, base) = (self.sides[*side].panel(self.entry as isize, self.row), kept.offsets(self.entry));
        let matrices = [Floats::new(&problem.distances.tensor), Floats::new(&problem.incoming.tensor)];
        for offsets in (0..summed.count()).map(|entry| summed.offsets(entry)) {
            let others = self.sides[1 - side].rows(base[0] + offsets[0], &(0..problem.pairs.sides[1 - side].rows()));
            for (j, other) in others.chunks_exact(own.len()).enumerate() {
                let at = |m: usize| {
                    matrices[m].get(
                        base[1 + m] + offsets[1 + m] + self.row as isize * strides[m][0] + j as isize * strides[m][1],
                    )
                };
                let (d, w) = (at(0), weight(at(1), at(0)));
                self.sums
                    .iter_mut()
                    .zip(own)
                    .zip(other)
                    .for_each(|((sum, x), y)| *sum += term(w, d, x.to_f64() - y.to_f64()));
            }
        }
    }
}
