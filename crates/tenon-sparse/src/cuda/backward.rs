//! Gradients. That of a convolution's features is the forward kernel on the reversed map.

use tenon_core::{Exec, Layout, Region, Result, Tensor, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, CHUNK_BYTES, Strided, pointer};
use tenon_cuda::sort::fill;
use tenon_cuda::weight_gradient::{Batch, Request, WeightGradient};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use crate::check::{ConvBackward, Map, PoolBackward, ReduceBackward, Reduction};
use crate::params::{MapView, ReverseParams, SpreadParams};
use crate::plan::ConvPlan;

#[derive(Debug)]
pub struct Reversal {
    reversed: Map,
    memory: Region,
}

impl Reversal {
    fn new(reversed: Map, layout: &mut Layout) -> Result<Self> {
        Ok(Self { reversed, memory: layout.reserve(&[reversed.bytes()])? })
    }

    fn run(&self, gpu: &Gpu, map: &Map, input_counts: *mut u32, workspace: &Workspace) -> Result<Map> {
        let reversed = Map { memory: workspace.words("map", self.memory, map.memory.device)?, ..self.reversed };
        fill(gpu, reversed.memory.address(), 4 * reversed.order_start(), u32::MAX)?;
        let params = ReverseParams { map: MapView::new(map), reversed: MapView::new(&reversed), input_counts };
        gpu.launch(&kernels::MAP_REVERSE, Launch::striding((map.output_rows * map.taps()).max(1)), &params)
            .map(|()| reversed)
    }
}

impl OnGpu for ConvBackward {
    type Plan = (Option<Reversal>, Option<ConvPlan>, WeightGradient);

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let (transposed, layer) = (self.transposed(), self.conv.weights);
        let reversed = transposed.map(|conv| conv.gather.map).filter(|map| !map.symmetric);
        let request = Request {
            layer,
            weight: self.weight,
            bias: self.bias,
            band_groups: (32 / layer.group_channels.max(layer.group_outputs)).clamp(1, layer.groups),
            run_channels: None,
            rows: self.conv.gather.map.expected_rows,
            allow_tf32: exec.allow_tf32,
        };
        Ok((
            reversed.map(|map| Reversal::new(map, layout)).transpose()?,
            transposed.map(|conv| conv.plan(exec, limits, layout)).transpose()?,
            WeightGradient::plan(request, limits, layout)?,
        ))
    }

    fn pack(&self, gpu: &Gpu, (_, features, _): &Self::Plan, workspace: &Workspace) -> Result<()> {
        self.transposed().zip(features.as_ref()).map_or(Ok(()), |(conv, plan)| conv.pack(gpu, plan, workspace))
    }

    fn run(
        &self,
        gpu: &Gpu,
        exec: &Exec,
        (reversal, features, weights): &Self::Plan,
        workspace: &Workspace,
    ) -> Result<()> {
        let gather = &self.conv.gather;
        if let Some((mut conv, plan)) = self.transposed().zip(features.as_ref()) {
            if let Some(reversal) = reversal {
                conv.gather.map = reversal.run(gpu, &gather.map, std::ptr::null_mut(), workspace)?;
            }
            conv.run(gpu, exec, plan, workspace)?;
        }
        let MapView { table, count, .. } = MapView::new(&gather.map);
        let (values, rows) =
            ([&gather.output, &gather.features].map(Strided::new), [gather.map.output_rows, gather.map.input_rows]);
        weights.add(gpu, workspace, &Batch { values, rows, table, count, weight_factor: std::ptr::null() }, true, true)
    }
}

impl SpreadParams {
    fn new(
        reduction: Reduction,
        values: &Option<[Tensor; 2]>,
        incoming: &Tensor,
        result: &Tensor,
        tallies: *mut u32,
    ) -> Self {
        let [features, output] = values.map(|values| values.each_ref().map(AnyFloats::new)).unwrap_or_default();
        Self {
            rows: result.shape()[0] as u32,
            outputs: incoming.shape()[0] as u32,
            channels: result.shape()[1] as u32,
            reduction: reduction as i32,
            tallies,
            features,
            output,
            incoming: AnyFloats::new(incoming),
            result: AnyFloats::new(result),
            ..Self::default()
        }
    }
}

impl OnGpu for PoolBackward {
    /// With the number of inputs of each output of a mean.
    type Plan = (Reversal, Region);

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let counted = usize::from(self.pool.reduction == Reduction::Mean) * self.pool.gather.map.output_rows;
        Ok((Reversal::new(self.reversed(), layout)?, layout.reserve(&[counted, size_of::<u32>()])?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (reversal, counts): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let (gather, counts) = (&self.pool.gather, workspace.pointer(*counts));
        let params = SpreadParams {
            reversed: MapView::new(&reversal.run(gpu, &gather.map, counts, workspace)?),
            winners: Strided::optional(&self.pool.winners),
            ..SpreadParams::new(self.pool.reduction, &self.values, &gather.output, &gather.features, counts)
        };
        let (dtype, rows) = (gather.features.dtype, gather.map.input_rows);
        let items = rows * (gather.channels() * dtype.size()).div_ceil(CHUNK_BYTES as usize);
        gpu.launch(&kernels::POOL_GRADIENT.of(dtype.tag()), Launch::striding(items), &params)
    }
}

impl OnGpu for ReduceBackward {
    type Plan = Region;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Region> {
        layout.reserve(&[self.tallies(), size_of::<u32>()])
    }

    fn run(&self, gpu: &Gpu, _: &Exec, tallies: &Region, workspace: &Workspace) -> Result<()> {
        let params = SpreadParams {
            owners: Strided::new(&self.owners),
            count: pointer(&self.count),
            ..SpreadParams::new(self.reduction, &self.values, &self.incoming, &self.result, workspace.pointer(*tallies))
        };
        if tallies.bytes > 0 {
            fill(
                gpu,
                params.tallies as usize,
                tallies.bytes,
                if self.reduction == Reduction::Max { u32::MAX } else { 0 },
            )?;
            gpu.launch(&kernels::REDUCE_TALLY, Launch::striding(self.result.count()), &params)?;
        }
        gpu.launch(&kernels::REDUCE_GRADIENT, Launch::striding(self.result.count()), &params)
    }
}
