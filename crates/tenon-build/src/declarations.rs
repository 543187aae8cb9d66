//! Finds the kernels' declarations in their sources, which needs no nvcc.

use std::collections::BTreeMap;

use crate::{BuildError, Result};

#[derive(Debug, PartialEq, Eq)]
pub struct Declaration {
    /// The struct that it takes.
    pub params: String,
    /// Whether a macro pastes more onto the name.
    pub is_family: bool,
}

impl Declaration {
    /// Whether `kernel` can be launched through this declaration of `name`.
    pub fn covers(&self, name: &str, kernel: &str) -> bool {
        kernel
            .strip_prefix(name)
            .is_some_and(|rest| if self.is_family { rest.starts_with('_') } else { rest.is_empty() })
    }
}

/// By name, or by the fixed start of the name.
pub fn find(source: &str) -> Result<BTreeMap<String, Declaration>> {
    let mut found: Vec<(String, Declaration)> = Vec::new();
    for rest in source.split("_KERNEL(").skip(1) {
        let mut arguments = rest.split([',', ')']).map(|word| word.trim_matches([' ', '\\', '\n']));
        let (Some(name), Some(params)) = (arguments.next(), arguments.next()) else { continue };
        // The macros' own definitions.
        if params == "Params" {
            continue;
        }
        let start = name.split_once("_##").map(|(start, _)| start);
        found.push((start.unwrap_or(name).into(), Declaration { params: params.into(), is_family: start.is_some() }));
    }
    for (name, own) in &found {
        let mut reached = found.iter().filter(|(other, _)| other == name || own.covers(name, other));
        if let Some((other, theirs)) = reached.find(|(_, theirs)| theirs.params != own.params) {
            return Err(BuildError::Message(format!(
                "kernel {other} takes {}, but its name makes it one of {name}, which take {}; rename it",
                theirs.params, own.params
            )));
        }
    }
    Ok(found.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_macro_declares_a_family() {
        let found =
            find("TENON_KERNEL(a_fill, Fill) {}\nTENON_RESIDENT_KERNEL(a_sum_##T##_2, \\\n Sum, 2) {}").unwrap();
        assert_eq!(found["a_fill"], Declaration { params: "Fill".into(), is_family: false });
        assert_eq!(found["a_sum"], Declaration { params: "Sum".into(), is_family: true });
    }

    #[test]
    fn a_family_cannot_reach_a_kernel_with_other_parameters() {
        let refusal = find("TENON_KERNEL(a_pack_##T, Pack) TENON_KERNEL(a_pack_bands_##T, Bands)").unwrap_err();
        assert!(
            refusal.to_string().starts_with("kernel a_pack_bands takes Bands, but its name makes it one of a_pack")
        );
    }
}
