//! Which layers share a kernel map, and when each map and value is last needed.

use std::collections::HashMap;

use crate::graph::{Graph, Kind, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// The number of the node's map, which is that of the first node to use it.
    pub map: Option<usize>,
    /// What can go once the node has run.
    pub ends_map: bool,
    pub ends: Vec<Value>,
}

pub fn share_maps(graph: &Graph) -> Vec<Step> {
    let level = |value: Value| if let Kind::Rows { level, .. } = graph.values[value] { Some(level) } else { None };
    let (mut steps, mut users, mut last_readers) = (Vec::new(), HashMap::new(), vec![None; graph.values.len()]);
    for (index, node) in graph.nodes.iter().enumerate() {
        let map = node.op.window().map(|window| {
            let [first, last] = users.entry((level(node.inputs[0]), level(node.output), window)).or_insert([index; 2]);
            *last = index;
            *first
        });
        steps.push(Step { map, ..Step::default() });
        node.reads().for_each(|value| last_readers[value] = Some(index));
    }
    users.into_values().for_each(|[_, last]| steps[last].ends_map = true);
    graph.outputs.iter().for_each(|output| last_readers[output.value] = None);
    for (value, reader) in last_readers.into_iter().enumerate() {
        reader.into_iter().for_each(|reader| steps[reader].ends.push(value));
    }
    steps
}
