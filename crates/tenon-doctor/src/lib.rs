//! `libtenon_doctor.so`: what this process has of CUDA, what is wrong with it, and whether Tenon works in it.

mod driver;
pub mod ffi;
mod libraries;
mod report;
mod self_tests;

pub use report::Report;

pub fn examine(with_self_tests: bool) -> Report {
    let mut report = Report::default();
    driver::examine(&mut report);
    libraries::examine(&mut report);
    if with_self_tests {
        self_tests::run(&mut report);
    }
    report
}
