//! `TENON_CUDA_ARCHS`: which GPU architectures get machine code, and which PTX.

use std::fmt;
use std::process::Command;

use crate::{BuildError, Result};

const EXAMPLE: &str = "75,80,90a,80-ptx";

/// For an nvcc of this version. Orin runs no other card's machine code.
pub fn default_list(nvcc: (u32, u32), is_arm: bool) -> String {
    let more = [("87", is_arm), ("120", nvcc >= (12, 8))];
    more.iter().filter(|(_, wanted)| *wanted).fold(EXAMPLE.into(), |list, (arch, _)| format!("{list},{arch}"))
}

/// For this machine's cards.
pub fn native_list() -> Result<String> {
    let output = Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]).output();
    let report = output.ok().filter(|output| output.status.success()).map(|output| output.stdout).unwrap_or_default();
    list_of_capabilities(&String::from_utf8_lossy(&report))
}

fn list_of_capabilities(report: &str) -> Result<String> {
    let names = report.split_whitespace().map(|word| if word == "9.0" { "90a".into() } else { word.replace('.', "") });
    let list = names.collect::<Vec<_>>().join(",");
    let no_card = |_| BuildError::Message("TENON_CUDA_ARCHS is 'native', but nvidia-smi names no usable GPU".into());
    Arch::parse_list(&list).map(|_| list).map_err(no_card)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arch {
    pub number: u32,
    /// An `a` target, whose code runs on exactly that architecture.
    pub exact: bool,
    pub ptx: bool,
}

impl Arch {
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        let words = list.split([',', ';', ' ']).filter(|word| !word.is_empty());
        let mut archs =
            words.map(Self::parse).collect::<Option<Vec<_>>>().filter(|archs| !archs.is_empty()).ok_or_else(|| {
                BuildError::Message(format!(
                    "TENON_CUDA_ARCHS is '{list}'; it must be 'native' or a list such as '{EXAMPLE}', from 60 up"
                ))
            })?;
        archs.sort();
        archs.dedup();
        Ok(archs)
    }

    fn parse(word: &str) -> Option<Self> {
        let name = word.strip_suffix("-ptx").unwrap_or(word);
        let digits = name.strip_suffix('a').unwrap_or(name);
        let number = digits.parse().ok().filter(|&number| number >= 60)?;
        Some(Self { number, exact: digits != name, ptx: name != word })
    }

    fn name(self) -> String {
        format!("{}{}", self.number, if self.exact { "a" } else { "" })
    }

    pub fn gencode(self) -> String {
        // Blackwell has no routes of its own, so it gets the Ampere class's, which have been tested.
        let source = if self.number >= 100 && !self.ptx && !self.exact { "80".into() } else { self.name() };
        format!("-gencode=arch=compute_{source},code={self}")
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", if self.ptx { "compute" } else { "sm" }, self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_becomes_nvcc_targets() {
        let flags: Vec<_> = Arch::parse_list("90a; 80-ptx,90a").unwrap().into_iter().map(Arch::gencode).collect();
        assert_eq!(flags, ["-gencode=arch=compute_80,code=compute_80", "-gencode=arch=compute_90a,code=sm_90a"]);
    }

    #[test]
    fn the_default_has_blackwell_where_nvcc_knows_it() {
        let last = |list: String| Arch::parse_list(&list).unwrap().pop().unwrap().gencode();
        assert_eq!(last(default_list((12, 8), false)), "-gencode=arch=compute_80,code=sm_120");
        assert_eq!(default_list((12, 6), true), "75,80,90a,80-ptx,87");
    }

    #[test]
    fn native_is_the_cards_present() {
        assert_eq!(list_of_capabilities("8.6\n9.0\n12.0\n").unwrap(), "86,90a,120");
        for report in ["", "[N/A]\n"] {
            assert!(list_of_capabilities(report).unwrap_err().to_string().contains("no usable GPU"));
        }
    }

    #[test]
    fn a_malformed_list_is_refused() {
        for list in [",", "8.6", "52", "80,hopper"] {
            assert!(Arch::parse_list(list).unwrap_err().to_string().contains(list));
        }
    }
}
