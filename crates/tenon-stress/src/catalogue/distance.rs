use tenon_core::DType::{I32, I64};
use tenon_core::ffi::Growable;
use tenon_distance::ffi::*;

use super::{Entry, entries};
use crate::scene::Scene;

fn sizes(s: &Scene) -> [i64; 4] {
    [2, 9, 11, 16].map(|size| s.size(size))
}

pub fn entries() -> Vec<Entry> {
    entries! {
        tenon_distance_cdist_forward, tenon_distance_cdist_forward_workspace: |s| {
            let (dtype, [b, p, r, m]) = (s.float_type(), sizes(s));
            let (x1, x2, output) = (s.input(dtype, &[b, p, m]), s.input(dtype, &[r, m]), s.output(dtype, &[b, p, r]));
            tenon_distance_cdist_args { x1, x2, output, p: s.real(2.0), metric: s.code(1), reserved: s.code(0), ..Growable::new() }
        };
        tenon_distance_cdist_backward, tenon_distance_cdist_backward_workspace: backward;
        tenon_distance_knn, tenon_distance_knn_workspace: knn;
        tenon_distance_match, tenon_distance_match_workspace: matcher;
    }.into()
}

fn backward(s: &Scene) -> tenon_distance_cdist_backward_args {
    let (dtype, [b, p, r, m]) = (s.float_type(), sizes(s));
    tenon_distance_cdist_backward_args {
        x1: s.input(dtype, &[b, p, m]),
        x2: s.input(dtype, &[r, m]),
        distances: s.output(dtype.sum_type(), &[b, p, r]),
        grad_distances: s.input(dtype.sum_type(), &[b, p, r]),
        grad_x1: s.output(dtype, &[b, p, m]),
        grad_x2: s.output(dtype, &[r, m]),
        p: s.real(2.0),
        metric: s.code(1),
        reserved: s.code(0),
        ..Growable::new()
    }
}

fn knn(s: &Scene) -> tenon_distance_knn_args {
    let (dtype, [b, p, r, m], k) = (s.float_type(), sizes(s), s.size(3));
    // On the CPU, the other shapes are searched through a tree.
    let [p, r, m] = s.choice([p, r, m], &[[100, 130, 3], [130, 300, 2]]);
    tenon_distance_knn_args {
        queries: s.input(dtype, &[b, p, m]),
        points: s.input(dtype, &[b, r, m]),
        query_count: s.count(p),
        point_count: s.count(r),
        distances: s.output(dtype, &[b, p, k]),
        indices: s.output(I64, &[b, p, k]),
        p: s.real(2.0),
        metric: s.code(1),
        reserved: s.code(0),
        ..Growable::new()
    }
}

fn matcher(s: &Scene) -> tenon_distance_match_args {
    let (dtype, [_, p, r, m]) = (s.float_type(), sizes(s));
    let (real, metric) = if dtype.size() == 1 {
        (tenon_core::DType::F32, TENON_DISTANCE_HAMMING)
    } else {
        (dtype, TENON_DISTANCE_MINKOWSKI)
    };
    tenon_distance_match_args {
        a: s.input(dtype, &[p, m]),
        b: s.input(dtype, &[r, m]),
        count_a: s.count(p),
        count_b: s.count(r),
        positions_a: s.input(real, &[p, 2]),
        positions_b: s.input(real, &[r, 2]),
        matches: s.output(I32, &[p]),
        distances: s.output(real, &[p, 2]),
        indices: s.output(I32, &[p, 2]),
        radius: s.real(1.0),
        ratio: s.real(0.9),
        max_distance: s.real(9.0),
        p: s.real(2.0),
        metric: s.code(metric),
        flags: s.code(3) as u32,
        ..Growable::new()
    }
}
