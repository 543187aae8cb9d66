//! LightGlue (Lindenberger et al., 2023): layers of self- and cross-attention, which stop once they are confident and
//! drop the points that cannot match, and then an assignment.

mod assign;
mod block;
mod points;

use tenon_core::cpu::Isa;
use tenon_core::{Exec, Result, require, supported};
use tenon_dense::rows::sigmoid;
use tenon_dense::{Linear, Rows};
use tenon_runtime::Buffer;

use crate::checkpoint::{self, Checkpoint};
use assign::Assignment;
pub use assign::Matches;
use block::{Block, Kind};
pub use points::Points;
use points::{Embedding, Tokens};

/// It stops once more than this share of the points is confident.
const DEPTH_CONFIDENCE: f32 = 0.95;
/// A confident point that is less matchable than this is dropped.
const LEAST_MATCHABILITY: f32 = 0.01;
/// A task's rows, which share each read of the weights.
const ROW_BLOCK: usize = 48;

/// A layer with one output.
struct Classifier(Linear);

struct Layer {
    own: Block,
    cross: Block,
    assignment: Assignment,
    /// The last layer has none.
    confidence: Option<Classifier>,
}

pub struct LightGlue {
    pub embedding: Embedding,
    layers: Vec<Layer>,
}

pub struct Rules {
    pub early_exit: bool,
    pub pruning: bool,
    pub threshold: f32,
}

fn linear(file: &Checkpoint, isa: Isa, name: &str, shape: [usize; 2], scale: f32) -> Result<Linear> {
    let (weight, bias) = file.layer(name, &shape, true)?;
    Linear::new(isa, shape, |o, i| scale * weight[o * shape[1] + i], |o| scale * bias[o])
}

impl Classifier {
    fn new(file: &Checkpoint, isa: Isa, name: &str, width: usize) -> Result<Self> {
        linear(file, isa, name, [1, width], 1.0).map(Self)
    }

    /// `function` of each point's logit.
    fn apply(&self, exec: &Exec, tokens: &Tokens, function: fn(f32) -> f32) -> Result<Buffer> {
        let (Self(layer), mut results) = (self, Buffer::new(exec, &[tokens.count])?);
        let tasks = tokens.states().chunks(ROW_BLOCK * layer.inputs).zip(results.chunks_mut(ROW_BLOCK));
        tenon_dense::with_scratch(exec, [ROW_BLOCK * layer.pitch()], tasks, |(states, results), [sums]| {
            let logits = layer.apply(Rows::of(states, layer.inputs), sums).iter().step_by(layer.pitch());
            results.iter_mut().zip(logits).for_each(|(result, &logit)| *result = function(logit));
        })?;
        Ok(results)
    }
}

impl LightGlue {
    pub fn load(file: Vec<u8>, isa: Isa) -> Result<Self> {
        const ANCHOR: &str = "posenc.Wr.weight";
        checkpoint::open(file, "LightGlue", ANCHOR, |file| {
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
            let layer = |index: usize| {
                let confidence = || Classifier::new(file, isa, &format!("token_confidence.{index}.token.0"), width);
                Ok(Layer {
                    own: Block::new(file, isa, Kind::Own, index, heads)?,
                    cross: Block::new(file, isa, Kind::Cross, index, heads)?,
                    assignment: Assignment::new(file, isa, index, width)?,
                    confidence: (index + 1 < depth).then(confidence).transpose()?,
                })
            };
            Ok(Self {
                embedding: Embedding::new(file, isa, width, [angles, coordinates])?,
                layers: (0..depth).map(layer).collect::<Result<_>>()?,
            })
        })
    }

    /// With the number of layers that ran.
    pub fn match_points(&self, exec: &Exec, [a, b]: &[Points; 2], rules: &Rules) -> Result<(Matches, usize)> {
        let mut sides = [self.embedding.embed(exec, a)?, self.embedding.embed(exec, b)?];
        let points = a.count + b.count;
        let mut depth = 0;
        while sides.iter().all(|side| side.count > 0) {
            let layer = &self.layers[depth];
            layer.own.apply(exec, &mut sides)?;
            layer.cross.apply(exec, &mut sides)?;
            depth += 1;
            if self.adapt(exec, depth - 1, &mut sides, points, rules)? {
                let finite = sides.iter().all(|side| side.states().iter().all(|value| value.is_finite()));
                require!(finite, "the network overflows with these weights");
                return Ok((layer.assignment.assign(exec, &sides, rules.threshold)?, depth));
            }
        }
        Ok((Matches::with_room(exec, 0)?, depth))
    }

    /// Whether this layer is the last. If not, it prunes.
    fn adapt(&self, exec: &Exec, index: usize, sides: &mut [Tokens; 2], points: usize, rules: &Rules) -> Result<bool> {
        let Layer { confidence: Some(confidence), assignment, .. } = &self.layers[index] else { return Ok(true) };
        // The classifier is less sure in the early layers, so the bar is higher there.
        let bar = (0.8 + 0.1 * (-4.0 * index as f64 / self.layers.len() as f64).exp()) as f32;
        let mut confidences = [None, None];
        if rules.early_exit {
            for (side, confidences) in sides.iter().zip(&mut confidences) {
                *confidences = Some(confidence.apply(exec, side, sigmoid)?);
            }
            let unsure = confidences.iter().flatten().flat_map(|side| side.iter()).filter(|&&it| it < bar).count();
            if 1.0 - unsure as f32 / points as f32 > DEPTH_CONFIDENCE {
                return Ok(true);
            }
        }
        for (side, confidences) in sides.iter_mut().zip(confidences).filter(|_| rules.pruning) {
            let matchability = assignment.matchability.apply(exec, side, sigmoid)?;
            let is_unsure = |at: usize| confidences.as_ref().is_some_and(|all| all[at] <= bar);
            // NaN stays, to be reported.
            side.retain(|at| matchability[at] > LEAST_MATCHABILITY || matchability[at].is_nan() || is_unsure(at));
        }
        Ok(false)
    }
}
