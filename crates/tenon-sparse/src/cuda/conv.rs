//! The launches of convolution and pooling.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use crate::check::{Conv, Gather, Pool};
use crate::pack::cuda as pack;
use crate::params::{ConvParams, MapView};
use crate::plan::{
    ConvPlan, Route, TiledWork, group_chunks, has_aligned_lists, has_staged_weights, reads_chunks, staged_ring_bytes,
    writes_chunks,
};

fn base_params(gather: &Gather) -> ConvParams {
    let (map, features) = (MapView::new(&gather.map), Strided::new(&gather.features));
    ConvParams {
        map,
        features,
        epilogue: EpilogueParams::new(&gather.epilogue, &gather.output),
        ..ConvParams::default()
    }
}

/// Pooling and channelwise layers count as one group.
fn direct_params(gather: &Gather, groups: usize, group_channels: usize) -> ConvParams {
    let columns = gather.output_channels() / groups;
    ConvParams {
        tiles: TileParams { groups: groups as u32, group_columns: columns as u32, ..TileParams::default() },
        group_channels: group_channels as u32,
        group_chunks: Divisor::new(columns.div_ceil(CHUNK_BYTES as usize / gather.features.dtype.size())),
        ..base_params(gather)
    }
}

fn row_chunks(params: &ConvParams) -> usize {
    params.tiles.groups as usize * params.group_chunks.value as usize
}

fn launch_direct(gpu: &Gpu, kind: &str, gather: &Gather, params: &ConvParams) -> Result<()> {
    let kernel = kernels::DIRECT.of(format_args!("{kind}_{}", gather.features.dtype.tag()));
    gpu.launch(&kernel, Launch::striding(gather.map.output_rows * row_chunks(params)), params)
}

impl Conv {
    fn direct_params(&self, packed_weights: usize) -> ConvParams {
        let groups = if self.weights.is_channelwise() { 1 } else { self.weights.groups };
        let mut params = direct_params(&self.gather, groups, self.weights.group_channels);
        params.tiles.weights = packed_weights as _;
        params
    }

    pub(crate) fn direct_weight_chunks(&self) -> usize {
        (self.gather.map.taps() * self.weights.group_channels).saturating_mul(row_chunks(&self.direct_params(0)))
    }

    fn run_direct(&self, gpu: &Gpu, weights: Region, workspace: &Workspace) -> Result<()> {
        let params = self.direct_params(workspace.address(weights));
        if !workspace.is_packed() {
            pack::for_direct(gpu, self, params)?;
        }
        launch_direct(gpu, if self.weights.is_channelwise() { "channelwise" } else { "grouped" }, &self.gather, &params)
    }

    fn tiled_params(&self, work: &TiledWork, workspace: &Workspace) -> ConvParams {
        let tiles = work.tiling.params(workspace, &work.regions);
        ConvParams { tiles, group_chunks: Divisor::new(group_chunks(self)), ..base_params(&self.gather) }
    }

    fn run_tiled(&self, gpu: &Gpu, work: &TiledWork, workspace: &Workspace) -> Result<()> {
        let (map, tiling, dtype) = (&self.gather.map, &work.tiling, self.dtype());
        let (mut params, mut copied_chunks) = (self.tiled_params(work, workspace), 0);
        if let Some(copy) = work.copy.filter(|_| !reads_chunks(self)) {
            let pitch = tiling.groups * group_chunks(self) * tiling.math.chunk_elements();
            params.features = Strided::rows(workspace.pointer(copy), pitch);
            copied_chunks = copy.bytes / CHUNK_BYTES as usize;
        }
        params.row_bytes = (params.features.strides[0] as usize * dtype.size()) as u32;
        let staged = matches!(work.route, Route::Staged { .. });
        let weights_in_place = staged && !workspace.is_packed() && has_staged_weights(self);
        pack::for_tiles(gpu, self, work, params, !workspace.is_packed() && !weights_in_place, copied_chunks)?;
        if weights_in_place {
            params.tiles.weights = self.weights.tensor.address() as _;
        }
        if let Some(order) = work.order.filter(|_| !has_aligned_lists(self)) {
            params.map = order.run(gpu, map, workspace)?;
        }
        params.writes_chunks = staged && writes_chunks(self);

        let blocks = Launch::blocks(tiling.tiles(map.output_rows));
        let (family, math, launch) = match work.route {
            Route::Staged { width, plain } => {
                let launch =
                    Launch { threads: STAGED_THREADS, shared_bytes: staged_ring_bytes(width, &gpu.limits()), ..blocks };
                (&kernels::STAGED, if plain { "fma32" } else { tiling.math.tag() }, launch)
            }
            Route::Narrow { .. } => (&kernels::NARROW, tiling.math.tag(), blocks),
            _ => (&kernels::TILED, tiling.math.tag(), tiling.product_launch(&gpu.limits(), map.output_rows)),
        };
        gpu.launch(&family.of(format_args!("{math}_{}", tiling.width)), launch, &params)?;
        gpu.launch(&kernels::MERGE.of(dtype.tag()), tiling.merge_launch(map.output_rows), &params)
    }
}

impl OnGpu for Conv {
    type Plan = ConvPlan;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<ConvPlan> {
        ConvPlan::new(self, exec, Route::choose(self, exec.allow_tf32, limits), limits, layout)
    }

    fn pack(&self, gpu: &Gpu, plan: &ConvPlan, workspace: &Workspace) -> Result<()> {
        match plan {
            ConvPlan::Nothing => Ok(()),
            ConvPlan::Tiled(work) => pack::for_tiles(gpu, self, work, self.tiled_params(work, workspace), true, 0),
            ConvPlan::Direct(weights) => pack::for_direct(gpu, self, self.direct_params(workspace.address(*weights))),
        }
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &ConvPlan, workspace: &Workspace) -> Result<()> {
        match plan {
            ConvPlan::Nothing => Ok(()),
            ConvPlan::Tiled(work) => self.run_tiled(gpu, work, workspace),
            ConvPlan::Direct(weights) => self.run_direct(gpu, *weights, workspace),
        }
    }
}

impl OnGpu for Pool {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        if self.gather.output.is_empty() {
            return Ok(());
        }
        launch_direct(
            gpu,
            "pool",
            &self.gather,
            &ConvParams {
                reduction: self.reduction as i32,
                winners: Strided::optional(&self.winners),
                selects: self.selects,
                ..direct_params(&self.gather, 1, 1)
            },
        )
    }
}
