//! Differentiable keypoint detection: local maxima of the scores, moved to the soft maximum of their window.

use tenon_core::{Exec, Result};
use tenon_dense::Image;
use tenon_runtime::Buffer;

use crate::aliked::{Picture, Selection};
use crate::params::DETECTOR_RADIUS as RADIUS;

const SIDE: usize = 2 * RADIUS + 1;
const TEMPERATURE: f32 = 0.1;
/// Less than any score.
const NOTHING: f32 = -1.0;

/// `combine` takes a pixel of `beside`, that of `map`, and the largest value in the window of `map`.
fn with_maxima(
    exec: &Exec,
    map: &Image,
    beside: &Image,
    combine: impl Fn(f32, f32, f32) -> f32 + Sync,
) -> Result<Image> {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    Image::by_rows(exec, [map.height, map.width, 1], map.width + 2 * RADIUS, |y, output, columns| {
        columns.fill(NOTHING);
        for row in (y.saturating_sub(RADIUS)..map.height.min(y + RADIUS + 1)).map(|y| map.row(y)) {
            columns[RADIUS..].iter_mut().zip(row).for_each(|(top, &value)| *top = larger(*top, value));
        }
        output.fill(NOTHING);
        for shift in 0..SIDE {
            output.iter_mut().zip(&columns[shift..]).for_each(|(top, &value)| *top = larger(*top, value));
        }
        for (top, (&beside, &value)) in output.iter_mut().zip(beside.row(y).iter().zip(map.row(y))) {
            *top = combine(beside, value, *top);
        }
    })
}

/// The scores of the maxima, and `NOTHING` elsewhere. Twice, those that only a suppressed pixel hid are added.
fn maxima(exec: &Exec, scores: &Image) -> Result<Image> {
    let mut marked = with_maxima(exec, scores, scores, |_, score, top| if score == top { score } else { NOTHING })?;
    for _ in 0..2 {
        let free = with_maxima(exec, &marked, scores, |score, _, top| if top == NOTHING { score } else { NOTHING })?;
        marked = with_maxima(exec, &free, &marked, |old, score, top| if score == top { old.max(score) } else { old })?;
    }
    Ok(marked)
}

/// The row and column of each maximum over `threshold` whose window is inside the picture.
fn above(maxima: &Image, threshold: f32) -> impl Iterator<Item = [u32; 2]> {
    (RADIUS..maxima.height.saturating_sub(RADIUS)).flat_map(move |y| {
        let inner = maxima.row(y).iter().enumerate().take(maxima.width.saturating_sub(RADIUS)).skip(RADIUS);
        inner.filter(move |&(_, &score)| score > threshold).map(move |(x, _)| [y as u32, x as u32])
    })
}

fn mean(scores: &Image) -> f32 {
    let total: f64 = (0..scores.height).flat_map(|y| scores.row(y)).map(|&score| f64::from(score)).sum();
    (total / (scores.height * scores.width) as f64) as f32
}

/// A keypoint as (x, y), and the score there.
fn refine(scores: &Image, [y, x]: [usize; 2]) -> ([f32; 2], f32) {
    let window: [_; SIDE * SIDE] = std::array::from_fn(|at| scores.row(y + at / SIDE - RADIUS)[x + at % SIDE - RADIUS]);
    let top = window.into_iter().fold(NOTHING, f32::max);
    let weights = window.map(|score| ((score - top) / TEMPERATURE).exp());
    let mean = |place: fn(usize) -> usize| {
        let moment: f32 = weights.iter().enumerate().map(|(at, w)| w * (place(at) as f32 - RADIUS as f32)).sum();
        moment / weights.iter().sum::<f32>()
    };
    let shift = [mean(|at| at % SIDE), mean(|at| at / SIDE)];
    let nearness = |place: usize, axis: usize| (1.0 - (place as f32 - RADIUS as f32 - shift[axis]).abs()).max(0.0);
    let score = window.iter().enumerate().map(|(at, score)| score * nearness(at % SIDE, 0) * nearness(at / SIDE, 1));
    ([x as f32 + shift[0], y as f32 + shift[1]], score.sum())
}

pub fn detect(
    exec: &Exec,
    scores: &Image,
    picture: &Picture,
    selection: &Selection,
) -> Result<(Buffer<[f32; 2]>, Buffer)> {
    let maxima = maxima(exec, scores)?;
    let (threshold, most) = match *selection {
        Selection::Above { threshold: Some(given), most } if above(&maxima, given).next().is_some() => (given, most),
        Selection::Above { most, .. } => (mean(scores), most),
        Selection::Best(most) => (0.0, most),
    };
    let candidates = || above(&maxima, threshold).filter(|&[y, x]| picture.allows(y as usize, x as usize));
    let mut pixels = Buffer::<[u32; 2]>::new(exec, &[candidates().count()])?;
    // A mask that another thread is changing must not leave a pixel unset.
    let found = pixels.iter_mut().zip(candidates()).map(|(pixel, found)| *pixel = found).count();
    let count = found.min(most);
    let rank = |&[y, x]: &[u32; 2]| (std::cmp::Reverse(scores.row(y as usize)[x as usize].to_bits()), y, x);
    if found > most {
        pixels[..found].select_nth_unstable_by_key(most, rank);
    }
    if found > most || matches!(selection, Selection::Best(_)) {
        pixels[..count].sort_unstable_by_key(rank);
    }
    let (mut keypoints, mut their_scores) = (Buffer::new(exec, &[count])?, Buffer::new(exec, &[count])?);
    for (at, pixel) in pixels[..count].iter().enumerate() {
        (keypoints[at], their_scores[at]) = refine(scores, pixel.map(|index| index as usize));
    }
    Ok((keypoints, their_scores))
}
