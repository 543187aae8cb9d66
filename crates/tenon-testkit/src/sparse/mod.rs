//! Sparse convolution's cases and references.

mod cases;
mod reference;

pub use cases::{Case, Kind, TABLE, Values};
pub use reference::{active_connections, convolve, gradients, output_sites, pool};

/// The batch index and then the coordinates.
pub type Site = Vec<i64>;

/// Every index into `shape`, in row-major order.
pub fn indices(shape: &[i64]) -> Vec<Site> {
    shape.iter().fold(vec![vec![]], |all, &size| {
        all.iter().flat_map(|first| (0..size).map(|i| [&first[..], &[i]].concat())).collect()
    })
}
