//! Rewrites the C headers under `include/tenon`, or with `--check` fails if one is stale.

use std::process::ExitCode;

use tenon_build::{Result, headers, repository_root};

fn main() -> Result<ExitCode> {
    let check = std::env::args().any(|argument| argument == "--check");
    let mut status = ExitCode::SUCCESS;
    for name in ["common"].iter().chain(headers::LIBRARIES) {
        let (path, text) = (repository_root().join(format!("include/tenon/{name}.h")), headers::public(name)?);
        if std::fs::read_to_string(&path).is_ok_and(|committed| committed == text) {
            continue;
        }
        if check {
            eprintln!("{} is stale; run `make headers`", path.display());
            status = ExitCode::FAILURE;
        } else {
            std::fs::write(path, text)?;
        }
    }
    Ok(status)
}
