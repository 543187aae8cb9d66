//! The files that the exporters of NVIDIA's Lidar_AI_Solution write for CenterPoint and BEVFusion.
//!
//! Their one input is the features. The grid is the first convolution's, and every list of axes is in the order of the
//! indices, whichever that is.

use std::collections::HashMap;

use tenon_core::{Error, Result, require, supported};
use tenon_sparse::ffi::*;

use super::proto::GraphProto;
use super::reader::{Reader, Scope, float_type};
use super::{at_node, outputs, standard, walk};
use crate::graph::{Finish, Graph, Op, Value, Window};
use crate::params::*;

const CONVOLUTION: &str = "SparseConvolution";

/// The input and the window of each layer that makes sites, by its `rulebook`.
type Rulebooks = HashMap<String, (Value, Window)>;

pub fn import<'a>(file: &'a GraphProto, mut scope: Scope<'a>) -> Result<Graph> {
    let first = file.node.iter().find(|node| node.op_type == CONVOLUTION);
    let (Some(first), Some(input)) = (first, file.input.first()) else {
        let example = file.node.first().map_or("none".into(), |node| format!("'{}' ({})", node.name, node.op_type));
        return Err(Error::Unsupported(format!(
            "it is no sparse network from tenon.export or NVIDIA's exporter; its first node is {example}"
        )));
    };
    let ((element, channels), node) = (scope.input(&input.name)?, Reader { node: first, scope: &scope });
    let dimensions = node.ints("kernel_size").len();
    let start =
        || Graph::new(float_type(element)?, channels, dimensions, node.per_axis("input_spatial_shape", dimensions, 0)?);
    let (mut graph, mut rulebooks, mut int8) = (at_node(first, start())?, Rulebooks::new(), 0);
    scope.values.insert(&input.name, Graph::INPUT);
    walk(file.node.iter().map(|node| &node.0), &mut scope, |node| {
        int8 += usize::from([node.text("precision"), node.text("output_precision")].contains(&"int8"));
        translate(node, &mut graph, &mut rulebooks)
    })?;
    if int8 > 0 {
        graph.notes.push(format!("{int8} layers are marked int8; they run in the network's type, by default float16"));
    }
    graph.outputs = outputs(file, &scope, &graph, |_| false)?;
    Ok(graph)
}

fn translate(node: Reader, graph: &mut Graph, rulebooks: &mut Rulebooks) -> Result<Value> {
    let input = node.value(0)?;
    let op = match node.node.op_type.as_str() {
        CONVOLUTION => return convolution(node, graph, rulebooks),
        "ScatterDense" => return scatter(node, graph),
        // The first size is the batch that it was exported with.
        "Reshape" => standard::reshape(node.ints("dims"), node.ints("dims").first().map_or(0, |&it| it), graph, input)?,
        "Transpose" => standard::transpose(node.ints("dims"))?,
        _ => return standard::translate(node, graph),
    };
    graph.push(&node.node.name, op, &[input], Finish::default(), None)
}

fn convolution(node: Reader, graph: &mut Graph, rulebooks: &mut Rulebooks) -> Result<Value> {
    let (input, rulebook) = (node.value(0)?, node.text("rulebook"));
    let kinds = [
        ("subm", TENON_SPARSE_SUBMANIFOLD),
        ("inverse", TENON_SPARSE_INVERSE),
        ("transposed", TENON_SPARSE_TRANSPOSED),
    ];
    let kind =
        kinds.into_iter().find(|(flag, _)| node.int(flag, 0) != 0).map_or(TENON_SPARSE_REGULAR, |(_, kind)| kind);
    let (mut window, mut target) = (node.window(kind, graph.dimensions)?, None);
    let one_tap = Window::one_tap(graph.dimensions);
    if kind == TENON_SPARSE_INVERSE {
        let missing = || Error::Invalid(format!("no earlier layer has its rulebook, '{rulebook}'"));
        let &(start, forward) = rulebooks.get(rulebook).ok_or_else(missing)?;
        (window, target) = (forward.undone(), Some(start));
    } else if [window.kernel, window.stride, window.padding] == [one_tap.kernel, one_tap.kernel, [0; 4]] {
        window = one_tap;
    } else if kind != TENON_SPARSE_SUBMANIFOLD {
        rulebooks.insert(rulebook.into(), (input, window));
    }
    let functions =
        [("", FUNCTION_NONE), ("None", FUNCTION_NONE), ("ReLU", FUNCTION_RELU), ("Sigmoid", FUNCTION_SIGMOID)];
    let function = Function::plain(node.choice("activation", &functions)?);
    let op = Op::Conv { window, weight: node.constant(1)?, groups: node.int("groups", 1).max(0) as usize };
    let sums =
        graph.push(&node.node.name, op, &[input], Finish { bias: node.optional(2)?, ..Finish::default() }, target)?;
    graph.push(&node.node.name, Op::Pointwise, &[sums], Finish { function, ..Finish::default() }, None)
}

fn scatter(node: Reader, graph: &mut Graph) -> Result<Value> {
    let layout = node.text("output_layout");
    supported!(["", "NCHW"].contains(&layout), "its output_layout is {layout}; only NCHW is read");
    let dense = graph.push(&node.node.name, Op::ToDense, &[node.value(0)?], Finish::default(), None)?;
    let (declared, sizes) = (node.ints("output_shape"), graph.dense(dense)?);
    let agrees = declared.is_empty() || declared[1..].iter().map(|&size| size as usize).eq(sizes.iter().copied());
    require!(agrees, "its output_shape disagrees with the layers before, which give each sample {sizes:?}");
    Ok(dense)
}
