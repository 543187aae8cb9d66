//! Gradients.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Epilogue, Result, Tensor, Weights, require, supported};

use super::sites::MAX_ROWS;
use super::{Conv, Gather, Map, Pool, Reduction};
use crate::ffi::*;

pub struct ConvBackward {
    /// Its output is the incoming gradient.
    pub conv: Conv,
    pub features: Option<Tensor>,
    pub weight: Option<Weights>,
    pub bias: Option<Tensor>,
}

impl ConvBackward {
    /// The convolution that gives the features' gradient. Unless its map is symmetric, that is still to be made.
    pub fn transposed(&self) -> Option<Conv> {
        let (Gather { map, output: features, .. }, weights) = (self.conv.gather, self.conv.weights.transposed());
        let (map, weights) = if map.symmetric { (map, weights.mirrored()) } else { (map.reversed(), weights) };
        let output = self.features.filter(|tensor| !tensor.is_empty())?;
        Some(Conv { gather: Gather { map, features, output, epilogue: Epilogue::default() }, weights })
    }
}

impl Problem for ConvBackward {
    type Args = tenon_sparse_conv_backward_args;
    const NAME: &str = "sparse_conv_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (conv, features, weight, bias) = unsafe {
            let args = read_struct("args", args)?;
            (
                Conv::with_output(
                    &read_struct("forward", args.forward)?,
                    ("grad_output", args.grad_output),
                    std::ptr::null(),
                )?,
                Tensor::read_optional("grad_features", args.grad_features)?,
                Tensor::read_optional("grad_weight", args.grad_weight)?,
                Tensor::read_optional("grad_bias", args.grad_bias)?,
            )
        };
        require!(conv.gather.output_channels() > 0, "grad_output has 0 channels; it needs at least 1");
        features.iter().try_for_each(|gradient| gradient.expect_gradient_of(&conv.gather.features))?;
        weight.iter().try_for_each(|gradient| gradient.expect_gradient_of_weight(&conv.weights.tensor))?;
        bias.iter().try_for_each(|gradient| gradient.expect_per_channel(&conv.gather.output))?;
        let weight = weight.map(|tensor| Weights::new(tensor, conv.weights.groups, tensor.shape().len() - 1));
        Ok(Self { conv, features, weight, bias })
    }

    fn device(&self) -> Device {
        self.conv.device()
    }

    fn operands(&self) -> Operands<'_> {
        let Gather { map, features, output, .. } = &self.conv.gather;
        Operands::default()
            .reading([&map.memory, features, output, &self.conv.weights.tensor])
            .writing(self.features.iter().chain(&self.bias).chain(self.weight.iter().map(|weight| &weight.tensor)))
    }
}

pub struct PoolBackward {
    /// Its features and output are their gradients.
    pub pool: Pool,
    /// The forward call's features and output, for a maximum without winners.
    pub values: Option<[Tensor; 2]>,
}

impl PoolBackward {
    pub fn reversed(&self) -> Map {
        self.pool.gather.map.reversed()
    }
}

/// # Safety
/// As for [`Tensor::read`].
unsafe fn forward_values(
    raw: [*const tenon_core::abi::tenon_tensor; 2],
    gradients: [&Tensor; 2],
) -> Result<[Tensor; 2]> {
    // SAFETY: the caller's promise.
    let values = unsafe { [Tensor::read("features", raw[0])?, Tensor::read("output", raw[1])?] };
    gradients.iter().zip(&values).try_for_each(|(gradient, of)| gradient.expect_gradient_of(of)).map(|()| values)
}

impl Problem for PoolBackward {
    type Args = tenon_sparse_pool_backward_args;
    const NAME: &str = "sparse_pool_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            let (forward, gradients) = (
                read_struct("forward", args.forward)?,
                [("grad_features", args.grad_features), ("grad_output", args.grad_output)],
            );
            let pool = Pool::with_gather(&forward, Gather::read(forward.map, gradients, std::ptr::null())?)?;
            let values = (pool.reduction == Reduction::Max && pool.winners.is_none())
                .then(|| {
                    forward_values([forward.features, forward.output], [&pool.gather.features, &pool.gather.output])
                })
                .transpose()?;
            Ok(Self { pool, values })
        }
    }

    fn device(&self) -> Device {
        self.pool.device()
    }

    fn operands(&self) -> Operands<'_> {
        let Gather { map, features, output, .. } = &self.pool.gather;
        Operands::default()
            .reading([&map.memory, output])
            .reading(self.values.iter().flatten().chain(&self.pool.winners))
            .writing([features])
    }
}

pub struct ReduceBackward {
    pub owners: Tensor,
    pub count: Option<Tensor>,
    /// The forward call's features and output, for a maximum.
    pub values: Option<[Tensor; 2]>,
    pub incoming: Tensor,
    pub result: Tensor,
    pub reduction: Reduction,
}

impl ReduceBackward {
    /// One word for each output of a mean, which counts its rows, or for each element of a maximum, its first row.
    pub fn tallies(&self) -> usize {
        match self.reduction {
            Reduction::Sum => 0,
            Reduction::Mean => self.incoming.shape()[0],
            Reduction::Max => self.incoming.count(),
        }
    }
}

impl Problem for ReduceBackward {
    type Args = tenon_sparse_reduce_backward_args;
    const NAME: &str = "sparse_reduce_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, read) = unsafe { (read_struct("args", args)?, |name, raw| Tensor::read(name, raw)) };
        let (owners, incoming, result) = (
            read("owners", args.owners)?,
            read("grad_output", args.grad_output)?,
            read("grad_features", args.grad_features)?,
        );
        let ([rows], [outputs, channels]) = (owners.sizes("[N]")?, incoming.sizes("[M, C]")?);
        supported!(
            rows.max(outputs).max(channels) <= MAX_ROWS,
            "there are {rows} rows, {outputs} outputs and {channels} channels; the limit is 2^31 - 1"
        );
        owners.expect_dtype(DType::I32)?;
        incoming.expect_float()?;
        incoming.expect_on_device_of(&owners)?;
        result.expect_shape(&[rows, channels], "with a row for each of the owners")?;
        result.expect_like(&incoming)?;
        let reduction = Reduction::from_abi(args.reduction, args.reserved)?;
        // SAFETY: the caller's promise.
        let (count, values) = unsafe {
            let values = (reduction == Reduction::Max)
                .then(|| forward_values([args.features, args.output], [&result, &incoming]));
            (Tensor::read_optional("count", args.count)?, values.transpose()?)
        };
        count.iter().try_for_each(|count| count.expect_count_beside(&owners))?;
        Ok(Self { owners, count, values, incoming, result, reduction })
    }

    fn device(&self) -> Device {
        self.owners.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading([&self.owners, &self.incoming])
            .reading(self.values.iter().flatten().chain(&self.count))
            .writing([&self.result])
    }
}
