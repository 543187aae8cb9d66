//! LightGlue's launches, from the descriptors to the pairs. Each takes both sides at once.

use std::mem::offset_of;

use tenon_core::{DType, Result, supported};
use tenon_cuda::Launch;
use tenon_cuda::params::{SMALL_TILE, SMALL_TILE_BYTES, STAGED_THREADS};
use tenon_dense::cuda::{Finish, HEAD_WIDTHS, Layer, Pass, Rotation, Rows};
use tenon_runtime::Array;

use super::on_both_sides;
use crate::backend::Cuda;
use crate::kernels;
use crate::lightglue::model::{Block, Kind, Model};
use crate::lightglue::{DEPTH_CONFIDENCE, LEAST_MATCHABILITY};
use crate::params::{AdaptParams, AssignParams, Choice, Classifier, Progress};
use crate::replay::{Recordable, zeros};

/// The most blocks that share one tile of points in the assignment.
const MAX_SHARES: usize = 8;

pub struct Network {
    pub model: Model<Cuda>,
    pub dtype: DType,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    /// For the points of each side.
    pub capacity: usize,
    pub early_exit: bool,
    pub pruning: bool,
}

pub struct Buffers {
    pub progress: Array,
    /// Each point's state, with room for its message beside it.
    pub states: Rows,
    /// The states themselves, for a model without an embedding.
    pub descriptors: Rows,
    pub turns: Array,
    pub origins: Array,
    pub pairs: Array,
    pub scores: Array,
}

impl From<&Layer> for Classifier {
    fn from(layer: &Layer) -> Self {
        Self { weights: layer.weights.address() as _, bias: layer.bias.address() as _ }
    }
}

impl Block<Cuda> {
    fn apply(&self, pass: Pass, joined: &Rows, Buffers { turns, origins, .. }: &Buffers) -> Result<()> {
        let (width, head_width) = (self.update.outputs, turns.tensor().shape()[2]);
        let part = |rows: &Rows, first: usize| rows.part(first..first + width);
        let (states, rotation) =
            (part(joined, 0), (self.kind == Kind::Own).then_some(Rotation { turns, origins, outputs: 2 * width }));
        let projected = self.projection.apply(pass, &states, Finish { rotation, ..Finish::PLAIN })?;
        let [queries, keys, values] =
            [0, projected.channels - 2 * width, projected.channels - width].map(|at| part(&projected, at));
        pass.attend([&queries, &keys, &values, &part(joined, width)], head_width, self.kind == Kind::Cross)?;
        let hidden = self.hidden.apply(pass, joined, Finish::PLAIN)?;
        pass.layer_norm_gelu(&hidden, &self.norm[0], &self.norm[1])?;
        self.update.apply_into(pass, &hidden, Finish { residual: Some(&states), ..Finish::PLAIN }, &states)
    }
}

impl Network {
    pub fn new(model: Model<Cuda>, dtype: DType) -> Result<Self> {
        let head_width = model.sizes.head_width;
        supported!(HEAD_WIDTHS.contains(&head_width), "its heads are {head_width} wide; a GPU takes {HEAD_WIDTHS:?}");
        Ok(Self { model, dtype })
    }

    /// Runs the layers. Whichever is the last leaves its `projected` states, and its `logits` of matchability.
    fn attend(&self, pass: Pass, form: Form, buffers: &Buffers, projected: &Rows, logits: &Array) -> Result<()> {
        let (width, mut states, each_point) =
            (self.model.sizes.width, buffers.states.clone(), on_both_sides(32 * form.capacity));
        let (marks, sources) =
            (pass.queue.empty(DType::U8, &states.sizes)?, pass.queue.empty(DType::I32, &states.sizes)?);
        if let Some(embedding) = &self.model.embedding {
            embedding.apply_into(pass, &buffers.descriptors, Finish::PLAIN, &states.part(0..width))?;
        }
        for (index, layer) in self.model.layers.iter().enumerate() {
            layer.blocks.iter().try_for_each(|block| block.apply(pass, &states, buffers))?;
            let is_last = layer.confidence.is_none();
            if !(is_last || form.early_exit || form.pruning) {
                continue;
            }
            let pruned =
                (form.pruning && !is_last).then(|| states.beside(pass.queue, self.dtype, 2 * width)).transpose()?;
            let params = AdaptParams {
                progress: buffers.progress.address() as _,
                capacity: form.capacity as u32,
                width: width as u32,
                layer: index as u32,
                is_last,
                states: states.strided(),
                matchability: (&layer.matchability).into(),
                confidence: layer
                    .confidence
                    .as_ref()
                    .filter(|_| form.early_exit)
                    .map(Classifier::from)
                    .unwrap_or_default(),
                bar: self.model.bar(index),
                least_matchability: LEAST_MATCHABILITY,
                depth_confidence: DEPTH_CONFIDENCE,
                logits: logits.address() as _,
                marks: marks.address() as _,
                origins: buffers.origins.address() as _,
                sources: pruned.as_ref().map_or(0, |_| sources.address()) as _,
                next_states: pruned.as_ref().map(Rows::strided).unwrap_or_default(),
            };
            pass.gpu.launch(&kernels::JUDGE.of(self.dtype.tag()), each_point, &params)?;
            pass.gpu.launch(&kernels::DECIDE, Launch::blocks(1), &params)?;
            let finishing = states.part(0..width).counted(buffers.progress.address() + offset_of!(Progress, finishing));
            layer.projection.apply_into(pass, &finishing, Finish::PLAIN, projected)?;
            if let Some(pruned) = pruned {
                pass.gpu.launch(&kernels::GATHER, each_point, &params)?;
                states = pruned;
            }
        }
        Ok(())
    }
}

fn assign(pass: Pass, buffers: &Buffers, projected: &Rows, logits: &Array) -> Result<()> {
    let (capacity, tiles) = (projected.sizes[1], projected.sizes[1] / SMALL_TILE as usize);
    let shares = (2 * pass.gpu.limits().multiprocessors / tiles).clamp(1, MAX_SHARES);
    // Each of a block's two columns of warps leaves eight bytes for a point.
    let parts = pass.queue.empty(DType::I64, &[shares, 2, 2, capacity])?;
    let (choices, tag) = (pass.queue.empty(DType::U8, &[capacity, size_of::<Choice>()])?, projected.dtype().tag());
    let params = AssignParams {
        progress: buffers.progress.address() as _,
        capacity: capacity as u32,
        width: projected.channels as u32,
        projected: projected.strided().data,
        own: logits.address() as _,
        shares: shares as u32,
        parts: parts.address() as _,
        choices: choices.address() as _,
        origins: buffers.origins.address() as _,
        pairs: buffers.pairs.address() as _,
        scores: buffers.scores.address() as _,
    };
    let scan = Launch {
        blocks: [tiles, shares, 2],
        threads: STAGED_THREADS,
        shared_bytes: SMALL_TILE_BYTES as usize,
        clustered: false,
    };
    pass.gpu.launch(&kernels::EXPONENTIALS.of(tag), scan, &params)?;
    pass.gpu.launch(&kernels::OWN_TERMS, on_both_sides(capacity), &params)?;
    pass.gpu.launch(&kernels::PARTNERS.of(tag), scan, &params)?;
    pass.gpu.launch(&kernels::CHOOSE, Launch::striding(capacity), &params)?;
    pass.gpu.launch(&kernels::COLLECT, Launch::blocks(1), &params)
}

impl Recordable for Network {
    type Form = Form;
    type Buffers = Buffers;

    fn buffers(&self, pass: Pass, Form { capacity, .. }: Form) -> Result<Buffers> {
        let (queue, sizes, progress) =
            (pass.queue, self.model.sizes, zeros(pass, DType::U8, &[size_of::<Progress>()])?);
        let states = Rows::new(queue, self.dtype, [2, capacity], 2 * sizes.width)?
            .counted(progress.address() + offset_of!(Progress, active));
        let descriptors = match &self.model.embedding {
            Some(embedding) => states.beside(queue, self.dtype, embedding.inputs)?,
            None => states.part(0..sizes.width),
        };
        Ok(Buffers {
            progress,
            states,
            descriptors,
            turns: queue.empty(DType::F32, &[2, capacity, sizes.head_width])?,
            origins: queue.empty(DType::I32, &[2, capacity])?,
            pairs: zeros(pass, DType::I32, &[capacity, 2])?,
            scores: zeros(pass, DType::F32, &[capacity])?,
        })
    }

    fn pass(&self, pass: Pass, form: Form, buffers: &Buffers) -> Result<()> {
        let projected = buffers.states.beside(pass.queue, self.dtype, self.model.sizes.width)?;
        let logits = pass.queue.empty(DType::F32, &projected.sizes)?;
        self.attend(pass, form, buffers, &projected, &logits)?;
        assign(pass, buffers, &projected, &logits)
    }
}
