//! The `tenon` domain.

use std::collections::HashSet;

use tenon_core::{Error, Result, require};
use tenon_sparse::ffi::*;

use super::proto::GraphProto;
use super::reader::{Reader, Scope, float_type};
use super::{at_node, outputs, standard, walk};
use crate::graph::{Finish, Graph, Op, Value, Voxelizer};
use crate::params::{FUNCTION_SILU, Function};

pub const DOMAIN: &str = "tenon";

const KINDS: [(&str, i32); 4] = [
    ("submanifold", TENON_SPARSE_SUBMANIFOLD),
    ("regular", TENON_SPARSE_REGULAR),
    ("transposed", TENON_SPARSE_TRANSPOSED),
    ("inverse", TENON_SPARSE_INVERSE),
];
const REDUCTIONS: [(&str, i32); 3] =
    [("sum", TENON_SPARSE_REDUCE_SUM), ("mean", TENON_SPARSE_REDUCE_MEAN), ("max", TENON_SPARSE_REDUCE_MAX)];

pub fn import<'a>(file: &'a GraphProto, mut scope: Scope<'a>) -> Result<Graph> {
    let Some((first, rest)) = file.node.split_first() else { return Err(Error::Invalid("it has no nodes".into())) };
    let mut graph = at_node(first, source(Reader { node: first, scope: &scope }))?;
    scope.values.extend(first.output.first().map(|name| (name.as_str(), Graph::INPUT)));
    walk(rest.iter().map(|node| &node.0), &mut scope, |node| match node.node.domain.as_str() {
        DOMAIN => translate(node, &mut graph),
        "" | "ai.onnx" => standard::translate(node, &mut graph),
        other => Err(Error::Unsupported(format!("Tenon does not know the domain '{other}'"))),
    })?;
    let mut plain = HashSet::new();
    for node in rest {
        if node.op_type == "Features" || (node.op_type == "Identity" && plain.contains(&*node.input[0])) {
            plain.insert(&*node.output[0]);
        }
    }
    graph.outputs = outputs(file, &scope, &graph, |name| plain.contains(name))?;
    Ok(graph)
}

/// The first node, which makes the input a sparse tensor.
fn source(node: Reader) -> Result<Graph> {
    let (element, channels) = node.scope.input(node.name_of(0)?)?;
    let (dimensions, voxelizer) = match node.node.op_type.as_str() {
        "SparseTensor" => (node.scope.input(node.name_of(1)?)?.1.saturating_sub(1), None),
        "Voxelize" => voxelizer(node).map(|(dimensions, voxelizer)| (dimensions, Some(voxelizer)))?,
        _ => return Err(Error::Invalid("the first node must be SparseTensor or Voxelize".into())),
    };
    require!(voxelizer.is_none() || channels >= dimensions, "points of {channels} columns have no {dimensions} axes");
    let dtype = float_type(node.int("to", element.into()) as i32)?;
    Ok(Graph { voxelizer, ..Graph::new(dtype, channels, dimensions, node.per_axis("spatial_shape", dimensions, 0)?)? })
}

fn voxelizer(node: Reader) -> Result<(usize, Voxelizer)> {
    let size = node.numbers(1)?;
    let (dimensions, range) = (size.len(), if node.has(2) { node.numbers(2)? } else { vec![0.0; 2 * size.len()] });
    require!(
        dimensions <= 4 && range.len() == 2 * dimensions,
        "it needs a size and two bounds for each of 1 to 4 axes"
    );
    let padded = |values: &[f64]| std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0.0));
    let voxelizer = Voxelizer {
        voxel_size: padded(&size),
        range: [padded(&range[..dimensions]), padded(&range[dimensions..])],
        grid_size: node.per_axis("grid_size", dimensions, 0)?,
        max_points: node.int("max_points", 0),
        max_voxels: node.int("max_voxels", 0),
        reduction: node.choice("reduction", &REDUCTIONS)?,
    };
    Ok((dimensions, voxelizer))
}

fn translate(node: Reader, graph: &mut Graph) -> Result<Value> {
    let (input, mut finish, mut target) = (node.value(0)?, Finish::default(), None);
    let window = || node.window(node.choice("kind", &KINDS)?, graph.dimensions);
    let op = match node.node.op_type.as_str() {
        "Features" => return graph.rows(input).map(|_| input),
        "SparseConv" => {
            (finish.bias, target) = (node.optional(2)?, node.has(3).then(|| node.value(3)).transpose()?);
            Op::Conv { window: window()?, weight: node.constant(1)?, groups: node.int("groups", 1).max(0) as usize }
        }
        "SparsePool" => Op::Pool { window: window()?, reduction: node.choice("reduction", &REDUCTIONS)? },
        "GlobalPool" => Op::GlobalPool { reduction: node.choice("reduction", &REDUCTIONS)? },
        "ToDense" => Op::ToDense,
        "Silu" => {
            finish.function = Function::plain(FUNCTION_SILU);
            Op::Pointwise
        }
        _ => return Err(Error::Unsupported("Tenon does not run this operator here".into())),
    };
    graph.push(&node.node.name, op, &[input], finish, target)
}
