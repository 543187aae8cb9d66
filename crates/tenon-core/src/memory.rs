//! The checks on addresses that every call passes before it writes anything.

use std::ops::Range;

use crate::abi::TENON_WORKSPACE_ALIGNMENT;
use crate::tensor::MAX_RANK;
use crate::{Epilogue, Error, Exec, Result, Tensor, Workspace, require};

/// An empty vector that can take `count` values, where a failed allocation would otherwise abort.
pub fn room_for<T>(count: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), count.saturating_mul(size_of::<T>()));
    values.try_reserve_exact(count).map(|()| values).map_err(|_| Error::no_host_memory(bytes))
}

/// The tensors of one call.
#[derive(Default)]
pub struct Operands<'a> {
    inputs: Vec<&'a Tensor>,
    outputs: Vec<&'a Tensor>,
    /// An input that may be the very same view as an output.
    in_place: Option<&'a Tensor>,
}

impl<'a> Operands<'a> {
    pub fn reading(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        self.inputs.extend(tensors);
        self
    }

    pub fn writing(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        self.outputs.extend(tensors);
        self
    }

    /// Adds a convolution's output and the parts of its epilogue.
    pub fn finishing(self, epilogue: &'a Epilogue, output: &'a Tensor) -> Self {
        Self { in_place: epilogue.residual.as_ref(), ..self.reading(epilogue.per_channel()).writing([output]) }
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Tensor> {
        self.inputs.iter().chain(&self.outputs).chain(&self.in_place).copied().filter(|tensor| !tensor.is_empty())
    }

    /// Refuses null, misaligned and overlapping memory and a short workspace, and hands out the workspace.
    pub fn admit(&self, exec: &Exec, workspace_bytes: usize) -> Result<Workspace> {
        let scratch = workspace_range(exec, workspace_bytes)?;
        for tensor in self.all() {
            require!(!overlap(&byte_range(tensor)?, &scratch), "{} overlaps the workspace", tensor.name);
        }
        for output in self.outputs.iter().copied().filter(|output| !output.is_empty()) {
            require!(
                !overlaps_itself(output),
                "{} has shape {:?} and strides {:?}; the elements of an output must not share memory",
                output.name,
                output.shape(),
                output.strides()
            );
            let written = byte_range(output)?;
            for other in self.all().filter(|&other| !std::ptr::eq(other, output)) {
                let in_place =
                    self.in_place.is_some_and(|input| std::ptr::eq(input, other)) && same_view(other, output);
                require!(
                    in_place || !overlap(&written, &byte_range(other)?),
                    "{} overlaps {}; an output needs memory of its own",
                    output.name,
                    other.name
                );
            }
        }
        Ok(Workspace::new(scratch))
    }
}

fn workspace_range(exec: &Exec, needed: usize) -> Result<Range<usize>> {
    if needed == 0 {
        return Ok(0..0);
    }
    let (start, given) = (exec.workspace, exec.workspace_bytes);
    if given < needed {
        return Err(Error::WorkspaceTooSmall { given, needed });
    }
    require!(start != 0, "workspace is null; this call needs {needed} bytes");
    require!(
        start.is_multiple_of(TENON_WORKSPACE_ALIGNMENT) && start.checked_add(needed).is_some(),
        "workspace is at {start:#x}; it must be memory aligned to {TENON_WORKSPACE_ALIGNMENT} bytes"
    );
    Ok(start..start + needed)
}

fn byte_range(tensor: &Tensor) -> Result<Range<usize>> {
    let (name, address, size) = (tensor.name, tensor.address(), tensor.dtype.size());
    require!(address != 0, "{name} has {} elements but its data is null", tensor.count());
    require!(
        address.is_multiple_of(size),
        "{name} starts at {address:#x}; {} must be aligned to {size} bytes",
        tensor.dtype
    );
    let at = |offset: isize| {
        let outside =
            || Error::Invalid(format!("{name} has strides {:?}, which leave the address space", tensor.strides()));
        address.checked_add_signed(offset * size as isize).ok_or_else(outside)
    };
    let reach = tensor.reach();
    Ok(at(reach.start)?..at(reach.end)?)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn same_view(a: &Tensor, b: &Tensor) -> bool {
    (a.address(), a.dtype, a.shape(), a.strides()) == (b.address(), b.dtype, b.shape(), b.strides())
}

/// False when each axis steps over all axes of smaller stride, as any slice of a dense tensor does.
fn overlaps_itself(tensor: &Tensor) -> bool {
    let mut axes = [(0, 1); MAX_RANK];
    for (axis, (stride, &size)) in axes.iter_mut().zip(tensor.strides().iter().zip(tensor.shape())) {
        *axis = (stride.unsigned_abs(), size);
    }
    axes.sort_unstable();
    let mut covered = 0;
    axes.into_iter().filter(|&(_, size)| size > 1).any(|(stride, size)| {
        let overlaps = stride <= covered;
        covered += stride * (size - 1);
        overlaps
    })
}
