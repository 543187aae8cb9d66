//! The CPU back end. Large problems are computed in blocks of packed rows, small ones pair by pair, and points of up to
//! three coordinates are searched through a tree.

mod backward;
mod block;
pub mod descend;
pub mod keys;
pub mod lists;
mod matrix;
mod nearest;
mod pair;
mod scan;
mod screen;
mod spatial;
pub mod tree;
