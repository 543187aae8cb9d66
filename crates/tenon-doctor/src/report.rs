//! The findings, as text and as JSON.

use std::path::PathBuf;

use serde_json::json;

pub struct Gpu {
    pub name: String,
    pub capability: i32,
    /// The architecture of the kernels that it would run.
    pub kernels: Option<u32>,
}

pub struct Mapped {
    /// Such as `cublasLt`.
    pub name: String,
    /// As the loader found it, and with links resolved.
    pub found_as: PathBuf,
    pub path: PathBuf,
    pub version: String,
}

pub struct SelfTest {
    pub library: &'static str,
    pub device: String,
    pub passed: bool,
}

#[derive(Default)]
pub struct Report {
    /// 1000 times the major CUDA release that the driver supports, and 10 times the minor.
    pub(crate) driver: Option<i32>,
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) libraries: Vec<Mapped>,
    pub(crate) self_tests: Vec<SelfTest>,
    pub(crate) notes: Vec<String>,
    /// A code for programs, and a message that ends with the fix.
    pub problems: Vec<(&'static str, String)>,
}

impl Report {
    pub(crate) fn driver_release(&self) -> Option<String> {
        self.driver.map(|version| format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub fn text(&self) -> String {
        let mut lines = vec![
            crate::ffi::build_info().to_string_lossy().into_owned(),
            format!("driver: {}", self.driver_release().map_or("none".into(), |release| format!("for CUDA {release}"))),
        ];
        lines.extend(self.gpus.iter().enumerate().map(|(ordinal, gpu)| {
            let kernels = gpu.kernels.map_or("no kernels".into(), |arch| format!("kernels for {arch}"));
            format!("GPU {ordinal}: {}, sm_{}, {kernels}", gpu.name, gpu.capability)
        }));
        lines.extend(
            self.libraries
                .iter()
                .map(|library| format!("mapped: {} {} at {}", library.name, library.version, library.path.display())),
        );
        lines.extend(self.self_tests.iter().map(|test| {
            format!("self-test: {} on {} {}", test.library, test.device, if test.passed { "passed" } else { "FAILED" })
        }));
        lines.extend(self.notes.iter().map(|note| format!("note: {note}")));
        lines.extend(self.problems.iter().map(|(_, message)| format!("PROBLEM: {message}")));
        lines.push(format!("problems: {}\n", self.problems.len()));
        lines.join("\n")
    }

    pub fn json(&self) -> String {
        let gpus: Vec<_> = self
            .gpus
            .iter()
            .map(|gpu| json!({"name": gpu.name, "capability": gpu.capability, "kernels": gpu.kernels}))
            .collect();
        let libraries: Vec<_> = self
            .libraries
            .iter()
            .map(|it| json!({"name": it.name, "version": it.version, "path": it.path.to_string_lossy()}))
            .collect();
        let self_tests: Vec<_> = self
            .self_tests
            .iter()
            .map(|it| json!({"library": it.library, "device": it.device, "passed": it.passed}))
            .collect();
        let problems: Vec<_> =
            self.problems.iter().map(|(code, message)| json!({"code": code, "message": message})).collect();
        let whole = json!({
            "build": crate::ffi::build_info().to_string_lossy(), "driver": self.driver_release(), "gpus": gpus,
            "libraries": libraries, "self_tests": self_tests, "notes": self.notes, "problems": problems,
        });
        format!("{whole:#}\n")
    }
}
