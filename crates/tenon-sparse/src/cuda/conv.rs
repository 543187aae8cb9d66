//! The launches of convolution and pooling.

use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{DIRECT, NARROW, PACK, TILED_FLOAT, TILED_HALF};
use super::route::{ConvPlan, Route, TiledWork, group_chunks, has_whole_chunks};
use crate::check::{Conv, Gather, Pool};
use crate::params::{ConvParams, MapView, PackParams};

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
    let name = format!("sparse_{kind}_{}", gather.features.dtype.tag());
    gpu.launch(&DIRECT, &name, Launch::striding(gather.map.output_rows * row_chunks(params)), params)
}

impl Conv {
    fn direct_params(&self) -> ConvParams {
        direct_params(
            &self.gather,
            if self.weights.is_channelwise() { 1 } else { self.weights.groups },
            self.weights.group_channels,
        )
    }

    fn pack_params(&self, conv: ConvParams) -> PackParams {
        let mut weight = WeightParams::new(&self.weights);
        if self.weights.is_channelwise() {
            // The direct kernels take such a layer as one group.
            weight.values.strides[1] = weight.values.strides[0];
        }
        PackParams { conv, weight, weight_blocks: 0, loose_features: Strided::new(&self.gather.features) }
    }

    pub(super) fn direct_weight_chunks(&self) -> usize {
        (self.gather.map.taps() * self.weights.group_channels).saturating_mul(row_chunks(&self.direct_params()))
    }

    fn run_direct(&self, gpu: &Gpu, packed_weights: usize) -> Result<()> {
        let mut params = self.direct_params();
        params.tiles.weights = packed_weights as _;
        let name = format!("sparse_pack_direct_{}", self.dtype().tag());
        gpu.launch(&PACK, &name, Launch::striding(self.direct_weight_chunks()), &self.pack_params(params))?;
        launch_direct(gpu, if self.weights.is_channelwise() { "channelwise" } else { "grouped" }, &self.gather, &params)
    }

    fn run_tiled(&self, gpu: &Gpu, work: &TiledWork, workspace: &Workspace) -> Result<()> {
        let (map, tiling, dtype, chunks) = (&self.gather.map, &work.tiling, self.dtype(), group_chunks(self));
        let mut params = ConvParams {
            tiles: tiling.params(workspace, &work.regions),
            group_chunks: Divisor::new(chunks),
            ..base_params(&self.gather)
        };
        let mut copied_chunks = 0;
        if !has_whole_chunks(self) || !self.gather.features.address().is_multiple_of(CHUNK_BYTES as usize) {
            // The direct kernels' weights take no more room than these.
            let Some(copy) = work.copy else { return self.run_direct(gpu, workspace.address(work.regions.weights)) };
            params.features =
                Strided::rows(workspace.pointer(copy), tiling.groups * chunks * tiling.math.chunk_elements());
            copied_chunks = copy.bytes / CHUNK_BYTES as usize;
        }
        params.row_bytes = (params.features.strides[0] as usize * dtype.size()) as u32;

        let (route, module, weight_blocks, launch) = if work.narrow {
            (
                "narrow",
                &NARROW,
                tiling.weight_chunks().div_ceil(BLOCK_THREADS as usize),
                Launch::blocks(tiling.tiles(map.output_rows)),
            )
        } else {
            let module = if dtype.is_half() { &TILED_HALF } else { &TILED_FLOAT };
            ("tiled", module, tiling.weight_pack_blocks(), tiling.product_launch(&gpu.limits(), map.output_rows))
        };
        let (tag, pack) =
            (tiling.math.tag(), PackParams { weight_blocks: weight_blocks as u32, ..self.pack_params(params) });
        let pack_blocks = weight_blocks + Launch::striding(copied_chunks).blocks[0];
        gpu.launch(&PACK, &format!("sparse_pack_{route}_{tag}"), Launch::blocks(pack_blocks), &pack)?;
        gpu.launch(module, &format!("sparse_{route}_{tag}_{}", tiling.width), launch, &params)?;
        gpu.launch(module, &format!("sparse_merge_{}", dtype.tag()), tiling.merge_launch(map.output_rows), &params)
    }
}

impl OnGpu for Conv {
    type Plan = ConvPlan;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<ConvPlan> {
        ConvPlan::new(self, exec.allow_tf32, Route::choose(self, exec.allow_tf32, limits), layout)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &ConvPlan, workspace: &Workspace) -> Result<()> {
        match plan {
            ConvPlan::Nothing => Ok(()),
            ConvPlan::Tiled(work) => self.run_tiled(gpu, work, workspace),
            ConvPlan::Direct(weights) => self.run_direct(gpu, workspace.address(*weights)),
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
