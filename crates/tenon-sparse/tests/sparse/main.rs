//! Tests of `libtenon_sparse`. Those that need a GPU are ignored unless asked for, and then fail without one.

mod backward;
mod dense;
mod faults;
mod fixture;
mod layers;
mod octree;
mod plans;
mod refusals;
mod scale;
mod voxelize;
