//! Finding and running nvcc, and checking what it made.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::arch::Arch;
use crate::{BuildError, Result, repository_root, setting};

/// The driver reserves a kernel's stack frame for every thread the GPU can hold: 16 GiB for 64 KiB on an H100.
const MAX_FRAME_BYTES: u64 = 1024;

const FLAGS: [&str; 6] =
    ["-fatbin", "-std=c++17", "-O3", "-Xptxas=-v", "-Xfatbin=-compress-all", "-Wno-deprecated-gpu-targets"];

pub struct Nvcc {
    program: PathBuf,
    host_compiler: PathBuf,
    pub version: (u32, u32),
}

impl Nvcc {
    /// `None` when `TENON_NVCC` is `none`.
    pub fn find() -> Result<Option<Self>> {
        let (program, version) = match setting("TENON_NVCC").as_deref() {
            Some("none") => return Ok(None),
            Some(named) => with_version(named.into()).ok_or_else(|| {
                BuildError::Message(format!("TENON_NVCC is '{named}', which is not an nvcc of CUDA 12 or later"))
            })?,
            None => {
                let homes =
                    ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(setting).map(|home| format!("{home}/bin/nvcc"));
                let candidates = setting("CUDACXX")
                    .into_iter()
                    .chain(homes)
                    .chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()]);
                let missing =
                    "there is no nvcc of CUDA 12 or later; set TENON_NVCC to one, or to 'none' for the CPU only";
                candidates
                    .map(PathBuf::from)
                    .find_map(with_version)
                    .ok_or_else(|| BuildError::Message(missing.into()))?
            }
        };
        // Only device code is kept, so the build machine's compiler serves when cross-compiling too.
        let host_compiler = match setting("CUDAHOSTCXX") {
            Some(named) => named.into(),
            None => {
                let host = std::env::var("HOST").expect("cargo sets HOST");
                cc::Build::new().cpp(true).cargo_metadata(false).target(&host).try_get_compiler()?.path().into()
            }
        };
        Ok(Some(Self { program, host_compiler, version }))
    }

    /// Compiles `source` to the fat binary `image` and returns the names of its kernels.
    pub fn compile(&self, source: &Path, image: &Path, archs: &[Arch], includes: &[&Path]) -> Result<Vec<String>> {
        let (log, stamp) = (image.with_extension("log"), image.with_extension("stamp"));
        if self
            .fingerprint(image, archs)
            .is_some_and(|now| std::fs::read_to_string(&stamp).is_ok_and(|then| then == now))
        {
            return kernels_within_frame_limit(&std::fs::read_to_string(log)?);
        }
        _ = std::fs::remove_file(&stamp);
        let mut report = self.run(source, image, archs, includes)?;
        // PTX has no frame sizes until it is assembled.
        let assembled = archs.iter().map(|&arch| Arch { ptx: false, ..arch });
        let unchecked: Vec<_> = assembled.filter(|arch| !archs.contains(arch)).collect();
        if !unchecked.is_empty() {
            report += &self.run(source, &image.with_extension("check"), &unchecked, includes)?;
        }
        std::fs::write(log, &report)?;
        std::fs::write(stamp, self.fingerprint(image, archs).unwrap_or_default())?;
        for line in report.lines().filter(|line| line.contains("warning") || line.contains("Performance Loss")) {
            println!("cargo::warning={line}");
        }
        kernels_within_frame_limit(&report)
    }

    /// Of an image and all that it was last made from, so that editing one kernel does not compile the others.
    fn fingerprint(&self, image: &Path, archs: &[Arch]) -> Option<String> {
        let (rule, mut hasher) = (std::fs::read_to_string(image.with_extension("d")).ok()?, DefaultHasher::new());
        (
            repository_root(),
            &self.program,
            self.version,
            &self.host_compiler,
            FLAGS,
            setting("TENON_NVCC_FLAGS"),
            archs,
        )
            .hash(&mut hasher);
        for file in rule.split_whitespace().filter(|word| ![":", "\\"].contains(word)) {
            std::fs::read(file).ok()?.hash(&mut hasher);
        }
        Some(hasher.finish().to_string())
    }

    fn run(&self, source: &Path, image: &Path, archs: &[Arch], includes: &[&Path]) -> Result<String> {
        let mut command = Command::new(&self.program);
        command.args(FLAGS).args(["-MMD", "-MF"]).arg(image.with_extension("d"));
        command.arg("-ccbin").arg(&self.host_compiler).args(archs.iter().map(|arch| arch.gencode()));
        command.args(setting("TENON_NVCC_FLAGS").unwrap_or_default().split_whitespace());
        for include in includes {
            command.arg("-I").arg(include);
        }
        let output = command.arg(source).arg("-o").arg(image).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() {
            Ok(report)
        } else {
            Err(BuildError::Message(format!("nvcc failed on {}:\n{report}", source.display())))
        }
    }
}

fn with_version(program: PathBuf) -> Option<(PathBuf, (u32, u32))> {
    let banner = String::from_utf8(Command::new(&program).arg("--version").output().ok()?.stdout).ok()?;
    let (major, minor) = banner.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    let version = (major.parse().ok()?, minor.parse().ok()?);
    (version.0 >= 12).then_some((program, version))
}

/// The sorted kernel names in a `ptxas -v` report, unless a function in it has too large a frame.
fn kernels_within_frame_limit(report: &str) -> Result<Vec<String>> {
    let (mut kernels, mut function) = (Vec::new(), "");
    for line in report.lines() {
        if let Some((_, rest)) = line.split_once("Compiling entry function '") {
            kernels.extend(rest.split('\'').next().map(String::from));
        } else if let Some((_, name)) = line.split_once("Function properties for ") {
            function = name;
        }
        for part in line.split(',') {
            let size = part.split_once(" bytes stack frame").or(part.split_once(" bytes cumulative stack size"));
            if let Some(bytes) =
                size.and_then(|(bytes, _)| bytes.trim().parse::<u64>().ok()).filter(|&b| b > MAX_FRAME_BYTES)
            {
                let message =
                    format!("kernel {function} has a stack frame of {bytes} bytes; the limit is {MAX_FRAME_BYTES}");
                return Err(BuildError::Message(message));
            }
        }
    }
    kernels.sort();
    kernels.dedup();
    Ok(kernels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(floats: usize, archs: &str) -> Result<Vec<String>> {
        let (program, version) = with_version(setting("TENON_NVCC").expect("TENON_NVCC is set").into()).unwrap();
        let source = std::env::temp_dir().join(format!("tenon-frame-{}-{floats}-{archs}.cu", std::process::id()));
        let body = format!("volatile float a[{floats}]; a[i[0]] = *x; *x = a[i[1]];");
        std::fs::write(&source, format!("extern \"C\" __global__ void deep(float* x, int* i) {{ {body} }}"))?;
        let nvcc = Nvcc { program, host_compiler: "c++".into(), version };
        let kernels = nvcc.compile(&source, &source.with_extension("fatbin"), &Arch::parse_list(archs)?, &[]);
        for extension in ["cu", "fatbin", "check", "log", "d", "stamp"] {
            let _ = std::fs::remove_file(source.with_extension(extension));
        }
        kernels
    }

    #[test]
    #[ignore = "needs TENON_NVCC"]
    fn a_frame_over_the_limit_fails_the_build() {
        for archs in ["80", "80-ptx"] {
            assert_eq!(compile(256, archs).unwrap(), ["deep"]);
            let refusal = compile(512, archs).unwrap_err().to_string();
            assert_eq!(refusal, "kernel deep has a stack frame of 2048 bytes; the limit is 1024");
        }
    }
}
