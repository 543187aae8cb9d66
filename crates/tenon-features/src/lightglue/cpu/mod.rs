//! LightGlue on the CPU.

mod assign;
mod block;
mod tokens;

use tenon_core::{DType, Exec, Result};
use tenon_dense::rows::sigmoid;
use tenon_dense::{Linear, Rows};
use tenon_runtime::Buffer;

use super::model::{Layer, Model};
use super::{DEPTH_CONFIDENCE, LEAST_MATCHABILITY, Matched, Points, Rules};
use crate::backend::{Cpu, overflow};
use assign::Matches;
use tokens::Tokens;

/// A task's rows, which share each read of the weights.
const ROW_BLOCK: usize = 48;

/// `function` of each point's logit from a layer with one output.
fn classify(exec: &Exec, layer: &Linear, tokens: &Tokens, function: fn(f32) -> f32) -> Result<Buffer> {
    let mut results = Buffer::new(exec, &[tokens.count])?;
    let tasks = tokens.states().chunks(ROW_BLOCK * layer.inputs).zip(results.chunks_mut(ROW_BLOCK));
    tenon_dense::with_scratch(exec, [ROW_BLOCK * layer.pitch()], tasks, |(states, results), [sums]| {
        let logits = layer.apply(Rows::of(states, layer.inputs), sums).iter().step_by(layer.pitch());
        results.iter_mut().zip(logits).for_each(|(result, &logit)| *result = function(logit));
    })?;
    Ok(results)
}

impl Model<Cpu> {
    pub fn match_points(&self, exec: &Exec, [a, b]: &[Points; 2], rules: &Rules) -> Result<Matched> {
        let (mut sides, mut layers) = ([self.embed(exec, a)?, self.embed(exec, b)?], 0);
        let matches = loop {
            if sides.iter().any(|side| side.count == 0) {
                break Matches::with_room(exec, 0)?;
            }
            let layer = &self.layers[layers];
            layer.blocks.iter().try_for_each(|block| block.apply(exec, &mut sides))?;
            layers += 1;
            if self.adapt(exec, layers - 1, &mut sides, a.count + b.count, rules)? {
                if !sides.iter().all(|side| side.states().iter().all(|value| value.is_finite())) {
                    return Err(overflow(DType::F32));
                }
                break layer.assign(exec, &sides, rules.threshold)?;
            }
        };
        let [pairs, scores] = matches.into_arrays();
        Ok(Matched { pairs, scores, layers })
    }

    /// Whether this layer is the last. If not, it prunes.
    fn adapt(&self, exec: &Exec, index: usize, sides: &mut [Tokens; 2], points: usize, rules: &Rules) -> Result<bool> {
        let Layer { confidence: Some(confidence), matchability, .. } = &self.layers[index] else { return Ok(true) };
        let bar = self.bar(index);
        let mut confidences = [None, None];
        if rules.early_exit {
            for (side, confidences) in sides.iter().zip(&mut confidences) {
                *confidences = Some(classify(exec, confidence, side, sigmoid)?);
            }
            let unsure = confidences.iter().flatten().flat_map(|side| side.iter()).filter(|&&it| it < bar).count();
            if 1.0 - unsure as f32 / points as f32 > DEPTH_CONFIDENCE {
                return Ok(true);
            }
        }
        for (side, confidences) in sides.iter_mut().zip(confidences).filter(|_| rules.pruning) {
            let matchability = classify(exec, matchability, side, sigmoid)?;
            let is_unsure = |at: usize| confidences.as_ref().is_some_and(|all| all[at] <= bar);
            // NaN stays, to be reported.
            side.retain(|at| matchability[at] > LEAST_MATCHABILITY || matchability[at].is_nan() || is_unsure(at));
        }
        Ok(false)
    }
}
