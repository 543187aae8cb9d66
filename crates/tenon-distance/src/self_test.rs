//! Tiny problems with known answers.

use tenon_core::DType::{F32, I32};
use tenon_core::Result;
use tenon_core::ffi::Growable;
use tenon_runtime::self_test::SelfTest;

use crate::ffi::*;

pub fn run(t: &mut SelfTest) -> Result<()> {
    let (a, b) = (t.tensor(F32, &[1, 2], &[1.0, 1.0])?, t.tensor(F32, &[2, 2], &[7.0, 9.0, 4.0, 5.0])?);
    let (distances, matches) = (t.tensor(F32, &[1, 2], &[])?, t.tensor(I32, &[1], &[])?);
    let (p, metric) = (2.0, TENON_DISTANCE_MINKOWSKI);
    // SAFETY: every pointer is to a local, and every tensor is the test's.
    unsafe {
        t.run(
            tenon_distance_cdist_forward,
            &tenon_distance_cdist_args { x1: &a, x2: &b, output: &distances, p, metric, ..Growable::new() },
        )?;
        t.expect("cdist", &distances, &[10.0, 5.0])?;
        t.run(
            tenon_distance_match,
            &tenon_distance_match_args { a: &a, b: &b, matches: &matches, p, metric, ..Growable::new() },
        )?;
        t.expect("matching", &matches, &[1.0])
    }
}
