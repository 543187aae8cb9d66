//! The passes that remove nodes.

use crate::graph::{Finish, Graph, Node, Op, Value};
use crate::params::Function;

pub fn drop_unused(graph: &mut Graph) {
    let mut used = vec![false; graph.values.len()];
    graph.outputs.iter().for_each(|output| used[output.value] = true);
    for node in graph.nodes.iter().rev() {
        if used[node.output] {
            node.reads().for_each(|value| used[value] = true);
        }
    }
    graph.nodes.retain(|node| used[node.output]);
}

/// Makes a scale and a bias part of the layer before. They stay in float32 beside its weights, so half types lose nothing.
pub fn fold_norms(graph: &mut Graph) {
    absorb(graph, |earlier, later, _| {
        let is_linear = |finish: &Finish| finish.residual.is_none() && finish.function == Function::NONE;
        (is_linear(&earlier.finish) && is_linear(later)).then(|| Finish {
            scale: combined(&earlier.finish.scale, &later.scale, |a, b| a * b),
            bias: combined(
                &earlier.finish.bias.as_ref().and(combined(&earlier.finish.bias, &later.scale, |a, b| a * b)),
                &later.bias,
                |a, b| a + b,
            ),
            ..Finish::default()
        })
    });
}

/// Makes an addition, and then an activation, part of the layer before.
pub fn fuse_epilogues(graph: &mut Graph) {
    absorb(graph, |earlier, later, other| {
        let fits = later.scale.is_none()
            && later.bias.is_none()
            && earlier.finish.function == Function::NONE
            && earlier.finish.residual.and(other).is_none()
            && (earlier.op == Op::Pointwise || later.function.in_epilogue().is_some());
        let residual = earlier.finish.residual.or(other);
        fits.then(|| Finish { residual, function: later.function, ..earlier.finish.clone() })
    });
}

fn combined(first: &Option<Vec<f32>>, second: &Option<Vec<f32>>, with: fn(f32, f32) -> f32) -> Option<Vec<f32>> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.iter().zip(second).map(|(&a, &b)| with(a, b)).collect()),
        _ => first.as_ref().or(second.as_ref()).cloned(),
    }
}

/// Offers `merge` each layer whose only reader is pointwise, that reader's finish, and its other term. The merged layer
/// takes the reader's place, where both terms are ready.
fn absorb(graph: &mut Graph, merge: impl Fn(&Node, &Finish, Option<Value>) -> Option<Finish>) {
    let mut readers = vec![0; graph.values.len()];
    let reads = graph.nodes.iter().flat_map(Node::reads).chain(graph.outputs.iter().map(|output| output.value));
    reads.for_each(|value| readers[value] += 1);
    let (mut placed, mut maker) = (Vec::<Option<Node>>::new(), vec![None::<usize>; graph.values.len()]);
    for mut node in std::mem::take(&mut graph.nodes) {
        let (input, Finish { residual, scale, .. }) = (node.inputs[0], &node.finish);
        let swapped = residual.filter(|_| scale.is_none()).map(|residual| (residual, Some(input)));
        let merged = [(input, *residual)].into_iter().chain(swapped).find_map(|(term, other)| {
            let at = maker[term].filter(|_| node.op == Op::Pointwise && readers[term] == 1)?;
            let earlier = placed[at].as_ref().filter(|it| it.op.window().is_some() || it.op == Op::Pointwise)?;
            Some((at, merge(earlier, &node.finish, other)?))
        });
        if let Some((at, finish)) = merged {
            node = Node { finish, output: node.output, ..placed[at].take().expect("it was found there") };
        }
        maker[node.output] = Some(placed.len());
        placed.push(Some(node));
    }
    graph.nodes = placed.into_iter().flatten().collect();
}
