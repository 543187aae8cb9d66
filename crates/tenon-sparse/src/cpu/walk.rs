//! From a site through a window to the keys of another grid.

use std::array::from_fn;

use crate::geometry::{AXES, Site};
use crate::params::{Grid, Window};

/// Of taps and of phases, so that what a walker remembers stays a small allocation.
const MOST_REMEMBERED: usize = 512;

/// How a coordinate `x` leads to those of the other grid: all lie around `x / divisor * factor`, and which of them it
/// is joined to depends only on the remainder, its phase.
struct Axis {
    divisor: i64,
    factor: i64,
    /// The centres whose whole window is inside the grid.
    inside: std::ops::Range<i64>,
}

pub struct Walker<'a> {
    window: &'a Window,
    grid: &'a Grid,
    from_output: bool,
    /// Later taps are left out.
    taps: usize,
    axes: [Axis; AXES],
    /// Along each axis, the share of the tap's number and of the key for each step that stays inside the grid.
    steps: [Vec<(usize, u64)>; AXES],
    /// For each phase met away from the border.
    stencils: Vec<Option<Vec<(usize, u64)>>>,
    /// Of the last walk by axes.
    latest: Vec<(usize, u64)>,
}

/// The sites that one is joined to.
pub struct Joined<'a> {
    /// Each one's tap and its key less `centre`, in the order of the taps. The sum wraps.
    pub stencil: &'a [(usize, u64)],
    pub centre: u64,
    /// One that was left out for being outside the grid.
    pub outside: Option<Site>,
}

impl<'a> Walker<'a> {
    pub fn new(window: &'a Window, grid: &'a Grid, from_output: bool, taps: usize) -> Self {
        let axes = from_fn(|axis| {
            let (stride, padding) = (i64::from(window.stride[axis]), i64::from(window.padding[axis]));
            let last = (window.sizes()[axis] as i64 - 1) * i64::from(window.dilation[axis]) - padding;
            let (divisor, factor, [below, above]) = if from_output == window.transposed {
                (stride, 1, [last.div_euclid(stride), (padding + stride - 1) / stride])
            } else {
                (1, stride, [padding, last])
            };
            Axis { divisor, factor, inside: grid.lower[axis] + below..grid.lower[axis] + grid.extent[axis] - above }
        });
        let phases = axes.iter().fold(1usize, |phases, axis: &Axis| phases.saturating_mul(axis.divisor as usize));
        let stencils = vec![None; if phases.max(taps) <= MOST_REMEMBERED { phases } else { 0 }];
        let (steps, latest) = (window.sizes().map(Vec::with_capacity), Vec::new());
        Self { window, grid, from_output, taps, axes, steps, stencils, latest }
    }

    #[inline(always)]
    pub fn walk(&mut self, site: &Site) -> Joined<'_> {
        let Some((phase, centre)) = self.phase_and_centre(site) else {
            let outside = self.walk_by_axes(site, 0);
            return Joined { stencil: &self.latest, centre: 0, outside };
        };
        if self.stencils[phase].is_none() {
            self.walk_by_axes(site, centre);
            self.stencils[phase] = Some(self.latest.clone());
        }
        Joined { stencil: self.stencils[phase].as_deref().unwrap_or_default(), centre, outside: None }
    }

    /// Unless the site needs [`Self::walk_by_axes`]. Padding can put the centre outside the grid, so its key wraps.
    #[inline(always)]
    fn phase_and_centre(&self, site: &Site) -> Option<(usize, u64)> {
        let (mut phase, mut key, mut inside) = (0usize, site.batch as u64, !self.stencils.is_empty());
        for (index, (axis, x)) in self.axes.iter().zip(site.at).enumerate() {
            let quotient = if axis.divisor <= 2 { x >> (axis.divisor - 1) } else { x.div_euclid(axis.divisor) };
            let centre = quotient * axis.factor;
            inside &= axis.inside.contains(&centre);
            phase = phase.wrapping_mul(axis.divisor as usize).wrapping_add((x - quotient * axis.divisor) as usize);
            key =
                key.wrapping_mul(self.grid.extent[index] as u64).wrapping_add((centre - self.grid.lower[index]) as u64);
        }
        inside.then_some((phase, key))
    }

    fn walk_by_axes(&mut self, site: &Site, centre: u64) -> Option<Site> {
        let (mut tap_stride, mut key_stride, mut reached, mut outside) = (1, 1, *site, [None; AXES]);
        let mut joined = true;
        for (axis, size) in self.window.sizes().into_iter().enumerate().rev() {
            self.steps[axis].clear();
            for k in 0..size {
                let Some(at) = self.window.across(axis, site.at[axis], k, self.from_output) else { continue };
                reached.at[axis] = at;
                match self.grid.index(axis, at) {
                    Some(index) => self.steps[axis].push((k * tap_stride, index * key_stride)),
                    None => outside[axis] = Some(at),
                }
            }
            joined &= !self.steps[axis].is_empty() || outside[axis].is_some();
            (tap_stride, key_stride) = (tap_stride * size, key_stride * self.grid.extent[axis] as u64);
        }
        let [first, second, third, last] = &self.steps;
        self.latest.clear();
        for a in first {
            for b in second {
                for c in third {
                    let (tap, key) = (a.0 + b.0 + c.0, site.batch as u64 * key_stride + a.1 + b.1 + c.1);
                    let all = last.iter().map(|d| (tap + d.0, (key + d.1).wrapping_sub(centre)));
                    self.latest.extend(all.take_while(|&(tap, _)| tap < self.taps));
                }
            }
        }
        let left_out = || Site { at: from_fn(|axis| outside[axis].unwrap_or(reached.at[axis])), ..reached };
        (joined && outside != [None; AXES]).then(left_out)
    }
}

#[cfg(test)]
mod tests {
    use tenon_cuda::params::Divisor;
    use tenon_testkit::Rng;

    use super::*;

    #[test]
    fn a_remembered_stencil_gives_the_keys_of_a_walk_by_axes() {
        let (mut random, mut remembered) = (Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let mut draw = |least: i32, most: i32| [least, least, random.i32(least..=most), random.i32(least..=most)];
            let (kernel, stride, padding, dilation) = (draw(1, 4), draw(1, 4), draw(0, 5), draw(1, 3));
            let (lower, extent) = (draw(0, 9).map(|x| -i64::from(x)), draw(1, 30).map(i64::from));
            let (grid, kernel) =
                (Grid { batch_size: 2, lower, extent, dimensions: 2 }, kernel.map(|k| Divisor::new(k as usize)));
            let window = Window { kernel, stride, padding, dilation, transposed: random.bool(), ..Window::default() };
            let mut walker = Walker::new(&window, &grid, random.bool(), random.usize(1..=window.taps()));
            for _ in 0..100 {
                let site = Site { batch: random.i64(0..2), at: [0, 0, random.i64(-12..40), random.i64(-12..40)] };
                let Joined { stencil, centre, outside } = walker.walk(&site);
                let keys: Vec<_> = stencil.iter().map(|&(tap, step)| (tap, centre.wrapping_add(step))).collect();
                assert_eq!(outside.is_some(), walker.walk_by_axes(&site, 0).is_some(), "{window:?} {grid:?} {site:?}");
                assert_eq!(keys, walker.latest, "{window:?} {grid:?} {site:?}");
                remembered += usize::from(walker.phase_and_centre(&site).is_some());
            }
        }
        assert!(remembered > 10_000);
    }
}
