//! `TENON_CUDA_ARCHS`: which GPU architectures get machine code, and which PTX.

use std::fmt;

use crate::{BuildError, Result};

pub const DEFAULT: &str = "75,80,90a,80-ptx";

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
                    "TENON_CUDA_ARCHS is '{list}'; it must be a list such as '{DEFAULT}', from 60 up"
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
        format!("-gencode=arch=compute_{},code={self}", self.name())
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
    fn a_malformed_list_is_refused() {
        for list in [",", "8.6", "52", "80,hopper"] {
            assert!(Arch::parse_list(list).unwrap_err().to_string().contains(list));
        }
    }
}
