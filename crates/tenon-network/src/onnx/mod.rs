//! Imports an ONNX file: Tenon's own, which docs/network.md describes, or one of NVIDIA's exporter.

mod nvidia;
mod own;
pub mod proto;
mod reader;
mod standard;

use tenon_core::{Error, Result, require, supported};

use crate::graph::{Graph, Kind, Output, Value};
use proto::{GraphProto, NodeProto};
use reader::{Reader, Scope};

/// The version of the `tenon` domain.
pub const FORMAT_VERSION: i64 = 1;
const MAX_NODES: usize = 1 << 12;

pub fn import(file: Vec<u8>) -> Result<Graph> {
    let (bytes, model) = (file.len(), proto::decode(file.into())?);
    let file = model.graph.as_ref().ok_or_else(|| Error::Invalid("it is cut or not ONNX: it has no graph".into()))?;
    supported!(file.node.len() <= MAX_NODES, "it has {} nodes; the limit is {MAX_NODES}", file.node.len());
    let scope = Scope::new(file, bytes);
    let version = model.opset_import.iter().find(|set| set.domain == own::DOMAIN).map(|set| set.version);
    let graph = match version {
        Some(FORMAT_VERSION) => own::import(file, scope),
        Some(other) => Err(Error::Unsupported(format!(
            "it has version {other} of Tenon's format, and this release reads {FORMAT_VERSION}; upgrade Tenon"
        ))),
        None if file.node.iter().any(|node| node.domain == own::DOMAIN) => {
            Err(Error::Invalid("it is cut: the version of Tenon's format is missing".into()))
        }
        None => nvidia::import(file, scope),
    }?;
    require!(!graph.outputs.is_empty(), "the graph has no output");
    Ok(graph)
}

/// Names the node in a failure.
fn at_node<T>(node: &NodeProto, result: Result<T>) -> Result<T> {
    result.map_err(|error| error.within(format_args!("node '{}' ({})", node.name, node.op_type)))
}

/// Gives each node to `translate`, and its first output the value that this returns.
fn walk<'a>(
    nodes: impl Iterator<Item = &'a NodeProto>,
    scope: &mut Scope<'a>,
    mut translate: impl FnMut(Reader) -> Result<Value>,
) -> Result<()> {
    for node in nodes {
        let [output] = &node.output[..] else {
            return at_node(node, Err(Error::Invalid("it must have one output".into())));
        };
        let value = at_node(node, translate(Reader { node, scope }))?;
        scope.values.insert(output, value);
    }
    Ok(())
}

/// Rows come with their sites unless they are `plain`.
fn outputs(file: &GraphProto, scope: &Scope, graph: &Graph, plain: impl Fn(&str) -> bool) -> Result<Vec<Output>> {
    supported!(file.output.len() <= MAX_NODES, "it has {} outputs; the limit is {MAX_NODES}", file.output.len());
    let output = |name: &String| {
        let value = scope.value(name)?;
        Ok(Output {
            name: name.clone(),
            value,
            sparse: matches!(graph.values[value], Kind::Rows { .. }) && !plain(name),
        })
    };
    file.output.iter().map(|declared| output(&declared.name)).collect()
}
