//! Tests of `libtenon_deform`. Those that need a GPU are ignored unless asked for, and then fail without one.

mod backward;
mod failures;
mod fixture;
mod plans;
mod points;
mod process;
mod refusals;
mod routes;
