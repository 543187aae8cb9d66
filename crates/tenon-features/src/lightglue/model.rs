//! LightGlue's layers from a checkpoint.

use tenon_core::cpu::Isa;
use tenon_core::memory::room_for;
use tenon_core::{Result, supported};
use tenon_dense::{Linear, Rows};

use crate::backend::Backend;
use crate::checkpoint::Checkpoint;

/// A name that only LightGlue has.
pub const ANCHOR: &str = "posenc.Wr.weight";

#[derive(Clone, Copy)]
pub struct Sizes {
    /// Of a point's state, of one head, and of a descriptor.
    pub width: usize,
    pub head_width: usize,
    pub descriptor_width: usize,
    /// 2, or 4 with a scale and an orientation.
    pub coordinates: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With queries, keys and values, of which the first two are turned by the position.
    Own,
    /// With keys, which are also the queries, and values.
    Cross,
}

/// An attention unit: each point gathers a message, from its own image or the other, and updates its state.
pub struct Block<B: Backend> {
    pub kind: Kind,
    /// Its outputs end with the keys and the values.
    pub projection: B::Linear,
    /// The update's first layer, on the state beside the message. The message's own projection is folded in.
    pub hidden: B::Linear,
    /// The scale and the shift.
    pub norm: [B::Values; 2],
    pub update: B::Linear,
}

pub struct Layer<B: Backend> {
    pub blocks: [Block<B>; 2],
    /// Gives the assignment its similarities, should this layer be the last.
    pub projection: B::Linear,
    /// These two have one output. The last layer has no confidence.
    pub matchability: B::Linear,
    pub confidence: Option<B::Linear>,
}

pub struct Model<B: Backend> {
    pub sizes: Sizes,
    /// Descriptors of the network's own width need none.
    pub embedding: Option<B::Linear>,
    /// [half of a head's width, coordinates]
    pub frequencies: B::Values,
    pub layers: Vec<Layer<B>>,
}

fn linear<B: Backend>(file: &Checkpoint, on: &B, name: &str, shape: [usize; 2], scale: f32) -> Result<B::Linear> {
    let (weight, bias) = file.layer(name, &shape, true)?;
    on.linear(shape, |o, i| scale * weight[o * shape[1] + i], |o| scale * bias[o])
}

impl<B: Backend> Block<B> {
    fn new(file: &Checkpoint, on: &B, kind: Kind, index: usize, heads: [usize; 2]) -> Result<Self> {
        let (unit, output) = if kind == Kind::Own { ("self_attn", "out_proj") } else { ("cross_attn", "to_out") };
        // The authors' first files name the layers the other way round.
        let is_old = file.has(&format!("{unit}.0.ffn.0.weight"));
        let name = |part: &str| {
            if is_old { format!("{unit}.{index}.{part}") } else { format!("transformers.{index}.{unit}.{part}") }
        };
        let (width, hidden) = (heads[0] * heads[1], 2 * heads[0] * heads[1]);
        // Queries and keys each take half of the attention's scale.
        let scale = |part_is_values: bool| if part_is_values { 1.0 } else { (heads[1] as f32).powf(-0.25) };
        let projection = if kind == Kind::Own {
            let (weight, bias) = file.layer(&name("Wqkv"), &[3 * width, width], true)?;
            // The file interleaves the three.
            let (row, scale) = (|o: usize| o % width * 3 + o / width, |o: usize| scale(o >= 2 * width));
            on.linear([3 * width, width], |o, i| scale(o) * weight[row(o) * width + i], |o| scale(o) * bias[row(o)])
        } else {
            let parts = [file.layer(&name("to_qk"), &[width; 2], true)?, file.layer(&name("to_v"), &[width; 2], true)?];
            let weight = |o: usize, i: usize| scale(o >= width) * parts[o / width].0[o % width * width + i];
            on.linear([2 * width, width], weight, |o| scale(o >= width) * parts[o / width].1[o % width])
        }?;

        let (first, first_bias) = file.layer(&name("ffn.0"), &[hidden, hidden], true)?;
        let (merge, merge_bias) = file.layer(&name(output), &[width, width], true)?;
        let on_message = Rows::of(&first, hidden).from_column(width);
        // The product of the two, with the bias as one more column.
        let column = |o: usize, i: usize| if o < width { merge[i * width + o] } else { merge_bias[i] };
        let merge = Linear::new(Isa::best(), [width + 1, width], column, |_| 0.0)?;
        let mut folded = room_for(hidden * merge.pitch())?;
        folded.resize(hidden * merge.pitch(), 0.0);
        merge.add_product(on_message, &mut folded);
        let folded = |o: usize, i: usize| folded[o * merge.pitch() + i];
        let weight = |o: usize, i: usize| if i < width { first[o * hidden + i] } else { folded(o, i - width) };
        let (scale, shift) = file.layer(&name("ffn.1"), &[hidden], true)?;
        Ok(Self {
            kind,
            projection,
            hidden: on.linear([hidden; 2], weight, |o| first_bias[o] + folded(o, width))?,
            norm: [on.values(scale)?, on.values(shift)?],
            update: linear(file, on, &name("ffn.3"), [width, hidden], 1.0)?,
        })
    }
}

impl<B: Backend> Model<B> {
    pub fn new(file: &Checkpoint, on: &B) -> Result<Self> {
        let ([angles, coordinates], [width, _]) =
            (file.sizes(ANCHOR)?, file.sizes("log_assignment.0.final_proj.weight")?);
        supported!(
            angles % 16 == 0 && width % (2 * angles) == 0 && [2, 4].contains(&coordinates),
            "'{ANCHOR}' has shape [{angles}, {coordinates}]; it must have 2 or 4 columns, \
             and rows that are a multiple of 16 and divide half of the width, {width}"
        );
        let heads = [width / (2 * angles), 2 * angles];
        // Any trace of a layer counts, so that a lost tensor is named and never makes a shallower model.
        let depth = 1 + file.last_layer().unwrap_or(0);
        let classifier = |name: String| linear(file, &on.wide(), &name, [1, width], 1.0);
        let layer = |index: usize| {
            let name = |part: &str| format!("log_assignment.{index}.{part}");
            Ok(Layer {
                blocks: [
                    Block::new(file, on, Kind::Own, index, heads)?,
                    Block::new(file, on, Kind::Cross, index, heads)?,
                ],
                projection: linear(file, on, &name("final_proj"), [width; 2], (width as f32).powf(-0.25))?,
                matchability: classifier(name("matchability"))?,
                confidence: (index + 1 < depth)
                    .then(|| classifier(format!("token_confidence.{index}.token.0")))
                    .transpose()?,
            })
        };
        let embeds = file.has("input_proj.weight") || file.has("input_proj.bias");
        let descriptor_width = if embeds { file.sizes::<2>("input_proj.weight")?[1] } else { width };
        Ok(Self {
            sizes: Sizes { width, head_width: heads[1], descriptor_width, coordinates },
            embedding: embeds.then(|| linear(file, on, "input_proj", [width, descriptor_width], 1.0)).transpose()?,
            frequencies: on.values(file.values(ANCHOR, &[angles, coordinates])?)?,
            layers: (0..depth).map(layer).collect::<Result<_>>()?,
        })
    }

    /// The confidence that a point needs after a layer. The classifier is less sure in the early ones, so it is higher there.
    pub fn bar(&self, layer: usize) -> f32 {
        (0.8 + 0.1 * (-4.0 * layer as f64 / self.layers.len() as f64).exp()) as f32
    }
}
