//! Convolution and pooling.

use tenon_core::Problem;
use tenon_core::abi::{tenon_epilogue, tenon_tensor};
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Epilogue, Error, Result, Tensor, Weights, require, supported};

use super::{Map, Sites};
use crate::ffi::*;
use crate::geometry::AXES;
use crate::params::{REDUCE_MAX, REDUCE_MEAN, REDUCE_SUM};
use crate::report::Report;

/// Keeps the kernels' channel arithmetic inside 32 bits.
const MAX_CHANNELS: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Reduction {
    Sum = REDUCE_SUM,
    Mean = REDUCE_MEAN,
    Max = REDUCE_MAX,
}

impl Reduction {
    pub(super) fn from_abi(value: i32, reserved: i32) -> Result<Self> {
        require!(reserved == 0, "args.reserved is {reserved}; it must be 0");
        match value {
            TENON_SPARSE_REDUCE_SUM => Ok(Self::Sum),
            TENON_SPARSE_REDUCE_MEAN => Ok(Self::Mean),
            TENON_SPARSE_REDUCE_MAX => Ok(Self::Max),
            _ => Err(Error::Unsupported(format!(
                "reduction is {value}; it must be a TENON_SPARSE_REDUCE_* value, 1 to 3, or 4 for a pool with a window"
            ))),
        }
    }
}

type Named = (&'static str, *const tenon_tensor);

/// What convolution and pooling share: features that a map carries to an output.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub map: Map,
    pub features: Tensor,
    pub output: Tensor,
    pub epilogue: Epilogue,
}

impl Gather {
    #[inline]
    pub fn channels(&self) -> usize {
        self.features.shape()[1]
    }

    pub fn output_channels(&self) -> usize {
        self.output.shape()[1]
    }

    /// # Safety
    /// As for [`Problem::check`].
    pub(super) unsafe fn read(
        map: *const tenon_sparse_map,
        [features, output]: [Named; 2],
        epilogue: *const tenon_epilogue,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let gather = unsafe {
            let (features, output) = (Tensor::read(features.0, features.1)?, Tensor::read(output.0, output.1)?);
            Self { map: Map::read(map)?, features, output, epilogue: Epilogue::read(epilogue)? }
        };
        let [inputs, outputs] = gather.map.rows();
        for (tensor, side, expected) in [(&gather.features, "input", inputs), (&gather.output, "output", outputs)] {
            let [rows, channels] = tensor.sizes("[rows, channels]")?;
            require!(rows == expected, "{} has {rows} rows; the map was built for {expected} {side} rows", tensor.name);
            supported!(channels <= MAX_CHANNELS, "{} has {channels} channels; the limit is 2^24", tensor.name);
        }
        gather.features.expect_float()?;
        gather.features.expect_on_device_of(&gather.map.memory)?;
        gather.output.expect_like(&gather.features)?;
        gather.epilogue.check(&gather.output).map(|()| gather)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading([&self.map.memory, &self.features]).finishing(&self.epilogue, &self.output)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub gather: Gather,
    pub weights: Weights,
}

impl Problem for Conv {
    type Args = tenon_sparse_conv_args;
    const NAME: &str = "sparse_conv";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            Self::with_output(&args, ("output", args.output), args.epilogue)
        }
    }

    fn device(&self) -> Device {
        self.gather.features.device
    }

    fn operands(&self) -> Operands<'_> {
        self.gather.operands().reading([&self.weights.tensor])
    }
}

impl Conv {
    /// # Safety
    /// As for [`Problem::check`].
    pub(super) unsafe fn with_output(
        args: &tenon_sparse_conv_args,
        output: Named,
        epilogue: *const tenon_epilogue,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (gather, weight) = unsafe {
            (
                Gather::read(args.map, [("features", args.features), output], epilogue)?,
                Tensor::read("weight", args.weight)?,
            )
        };
        require!(args.groups >= 1, "groups is {}; it must be at least 1", args.groups);
        let (groups, channels, kernel) =
            (args.groups as usize, gather.channels(), &gather.map.kernel[AXES - gather.map.dimensions..]);
        let (outputs, group_channels) = match weight.shape() {
            [outputs, sizes @ .., group_channels] if sizes == kernel => (*outputs, *group_channels),
            shape => {
                let message = format!(
                    "weight has shape {shape:?}, but the map was built for the kernel {kernel:?}; it must be [Co, kernel, C / groups]"
                );
                return Err(Error::Invalid(message));
            }
        };
        require!(channels > 0, "features has 0 channels; it needs at least 1");
        require!(
            group_channels.checked_mul(groups) == Some(channels),
            "features has {channels} channels; it must have groups ({groups}) times the weight's {group_channels}"
        );
        require!(
            outputs.is_multiple_of(groups),
            "weight has {outputs} output channels; groups ({groups}) must divide them"
        );
        gather.output.expect_shape(&[gather.map.rows()[1], outputs], "with the weight's output channels")?;
        weight
            .expect_like(&gather.features)
            .map(|()| Self { gather, weights: Weights::new(weight, groups, weight.shape().len() - 1) })
    }

    pub fn dtype(&self) -> DType {
        self.gather.features.dtype
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub gather: Gather,
    pub reduction: Reduction,
    pub winners: Option<Tensor>,
    /// Whether the winners are read, and name the input to take. The reduction is then the maximum.
    pub selects: bool,
}

impl Problem for Pool {
    type Args = tenon_sparse_pool_args;
    const NAME: &str = "sparse_pool";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            Self::with_gather(
                &args,
                Gather::read(args.map, [("features", args.features), ("output", args.output)], args.epilogue)?,
            )
        }
    }

    fn device(&self) -> Device {
        self.gather.features.device
    }

    fn operands(&self) -> Operands<'_> {
        if self.selects {
            self.gather.operands().reading(&self.winners)
        } else {
            self.gather.operands().writing(&self.winners)
        }
    }
}

impl Pool {
    /// # Safety
    /// As for [`Problem::check`].
    pub(super) unsafe fn with_gather(args: &tenon_sparse_pool_args, gather: Gather) -> Result<Self> {
        gather.output.expect_shape(&[gather.map.rows()[1], gather.channels()], "with the features' channels")?;
        let selects = args.reduction == TENON_SPARSE_REDUCE_WINNER;
        let reduction =
            Reduction::from_abi(if selects { TENON_SPARSE_REDUCE_MAX } else { args.reduction }, args.reserved)?;
        // SAFETY: the caller's promise.
        let winners = unsafe { Tensor::read_optional("winners", args.winners) }?;
        require!(winners.is_some() || !selects, "winners is null; TENON_SPARSE_REDUCE_WINNER reads it");
        require!(winners.is_none() || reduction == Reduction::Max, "winners is given, but only a maximum has any");
        supported!(
            winners.is_none() || gather.map.repeating[1].is_none(),
            "winners is given, but the output's sites repeat"
        );
        winners
            .iter()
            .try_for_each(|winners| winners.expect_beside(gather.output.shape(), DType::I32, &gather.output))?;
        Ok(Self { gather, reduction, winners, selects })
    }
}

pub struct GlobalPool {
    pub sites: Sites,
    pub features: Tensor,
    pub output: Tensor,
    pub reduction: Reduction,
    pub(crate) report: Report,
}

impl Problem for GlobalPool {
    type Args = tenon_sparse_global_pool_args;
    const NAME: &str = "sparse_global_pool";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            let sites = Sites::read(Sites::ONLY, args.sites)?;
            let (features, output) = (Tensor::read("features", args.features)?, Tensor::read("output", args.output)?);
            output.expect_shape(
                &[sites.grid.batch_size as usize, sites.channels_of(&features)?],
                "one row for each sample",
            )?;
            output.expect_like(&features)?;
            let report = Report::new(Tensor::read_optional("report", args.report)?, &features)?;
            Ok(Self { sites, features, output, reduction: Reduction::from_abi(args.reduction, args.reserved)?, report })
        }
    }

    fn device(&self) -> Device {
        self.features.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading(self.sites.tensors())
            .reading([&self.features])
            .writing([&self.output])
            .writing(&self.report.0)
    }
}
