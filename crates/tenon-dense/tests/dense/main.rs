//! Tests of the plain layers. Those that need a GPU are ignored unless asked for, and then fail without one.

mod cpu;
mod gpu;
