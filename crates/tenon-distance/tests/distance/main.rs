//! Tests of `libtenon_distance`. Those that need a GPU are ignored unless asked for, and then fail without one.

mod index;
mod matrix;
mod nearest;
mod small;
mod trees;
