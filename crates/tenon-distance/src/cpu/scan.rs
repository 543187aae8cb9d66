//! Nearest neighbours by comparing blocks of queries with every point.

use tenon_core::cpu::Real;

use super::block::{Blocks, COLUMNS, ROWS};
use super::lists::{Entry, distance, entry, offer};
use super::nearest::Task;
use super::screen::Screen;
use crate::check::Metric;

pub fn scan<R: Real>(blocks: &Blocks<R>, task: Task, scratch: &mut [R]) {
    let Task { entries, rows, columns, lists, k } = task;
    let (panel, mut next) = (blocks.plan.panel, columns.start);
    while next < columns.end && Screen::serves(blocks, k) {
        let span = next..columns.end.min(next + COLUMNS * panel);
        let (values, estimates) = scratch.split_at_mut(ROWS * COLUMNS);
        let (screen, mut computed) = (Screen::new(blocks, entries, rows.clone(), span.clone(), estimates), 0);
        for (query, list) in rows.clone().zip(lists.chunks_exact_mut(k)) {
            let known = distance(&list[k - 1]).powi(if blocks.pairs.metric == Metric::Euclidean { 2 } else { 1 });
            for first in screen.panels(query - rows.start, estimates, k, known).map(|index| next + index * panel) {
                let columns = first..span.end.min(first + panel);
                blocks.compute(entries, query..query + 1, columns.clone(), values);
                offer_row(list, first, &values[..columns.len()]);
                computed += panel;
            }
        }
        next = span.end;
        // Far from the origin, products rule out too little.
        if 8 * computed > rows.len() * span.len() {
            break;
        }
    }
    for first in (next..columns.end).step_by(COLUMNS) {
        let columns = first..columns.end.min(first + COLUMNS);
        blocks.compute(entries, rows.clone(), columns.clone(), scratch);
        for (values, list) in scratch.chunks_exact(COLUMNS).zip(lists.chunks_exact_mut(k)).take(rows.len()) {
            offer_row(list, first, &values[..columns.len()]);
        }
    }
}

#[inline(always)]
fn offer_row<R: Real>(list: &mut [Entry], first: usize, values: &[R]) {
    for (values, first) in values.chunks(32).zip((first..).step_by(32)) {
        // Most runs hold nothing nearer, which a vectorised count shows. An unfilled list's bound is NaN.
        let bound = R::from_f64(f64::from_bits(list[list.len() - 1][0]));
        if values.iter().map(|&value| u32::from(value >= bound)).sum::<u32>() as usize != values.len() {
            (first..).zip(values).for_each(|(point, value)| offer(list, entry(value.to_f64(), point as u64)));
        }
    }
}
