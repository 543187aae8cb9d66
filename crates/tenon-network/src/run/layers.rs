//! One pass through a graph's layers, on whatever frame and memory it is given.

use std::sync::Arc;

use tenon_core::abi::tenon_epilogue;
use tenon_core::ffi::Growable;
use tenon_core::{Exec, Problem, Result};
use tenon_runtime::branches::Branches;
use tenon_runtime::plan::run;
use tenon_runtime::{Array, PackedWeights, Plan, Queue};
use tenon_sparse::check::{Conv, GlobalPool, Pool, ToDense};
use tenon_sparse::ffi::*;
use tenon_sparse::handles::{Frame, KernelMap, SiteSet, ThroughMap};

use super::Network;
use super::input::Buffers;
use super::weights::Weights;
use crate::graph::{Kind, Node, Op, Value, Window};
use crate::pointwise::Pointwise;

/// The branches of a frame's graph. Sites and maps need no features, so they are made while earlier layers compute.
const LAYERS: usize = 0;
const SITES: usize = 1;
const FIRST_MAPS: usize = 2;
const MAP_BRANCHES: usize = 2;

/// A value, with its sites unless it is dense.
#[derive(Clone)]
pub struct Computed {
    pub values: Array,
    pub sites: Option<Arc<SiteSet>>,
}

/// Packed weights by node, and where those that are missing go.
pub struct Kept<'a> {
    pub weights: &'a mut [Option<PackedWeights>],
    pub pack_in: Option<&'a Exec>,
}

pub struct Pass<'a> {
    network: &'a Network,
    queue: &'a Queue,
    branches: &'a Branches,
    frame: &'a Frame,
    values: Vec<Option<Array>>,
    levels: Vec<Option<Arc<SiteSet>>>,
    maps: Vec<Option<KernelMap>>,
    maps_built: usize,
    batch_size: usize,
}

impl<'a> Pass<'a> {
    /// Makes the first features and sites.
    pub fn start(
        network: &'a Network,
        queue: &'a Queue,
        branches: &'a Branches,
        frame: &'a Arc<Frame>,
        buffers: &Buffers,
    ) -> Result<Self> {
        branches.switch(queue, SITES, LAYERS)?;
        let (features, sites) = buffers.start(network, queue, frame.clone())?;
        branches.switch(queue, LAYERS, SITES)?;
        let (graph, batch_size) = (&network.graph, sites.list.batch_size as usize);
        let (mut values, mut levels) = (vec![None; graph.values.len()], vec![None; graph.levels.len()]);
        (values[0], levels[0]) = (Some(features), Some(sites));
        let maps = vec![None; graph.nodes.len()];
        Ok(Self { network, queue, branches, frame, values, levels, maps, maps_built: 0, batch_size })
    }

    /// Returns the graph's outputs. `after` sees each node's result.
    pub fn run(
        mut self,
        mut kept: Option<Kept>,
        mut after: impl FnMut(&Node, &Array) -> Result<()>,
    ) -> Result<Vec<Computed>> {
        let Network { graph, steps, weights, .. } = self.network;
        for (index, (node, step)) in graph.nodes.iter().zip(steps).enumerate() {
            let slot = kept.as_mut().map(|kept| (&mut kept.weights[index], kept.pack_in));
            let result = self.layer(node, &weights[index], step.map, slot);
            let result = result.map_err(|error| error.within(format_args!("layer '{}'", node.name)))?;
            after(node, &result)?;
            self.values[node.output] = Some(result);
            step.ends.iter().for_each(|&value| self.values[value] = None);
            step.map.filter(|_| step.ends_map).into_iter().for_each(|map| self.maps[map] = None);
        }
        let computed = |value| Computed { values: self.value(value).clone(), sites: self.sites(value).cloned() };
        Ok(graph.outputs.iter().map(|output| computed(output.value)).collect())
    }

    pub fn value(&self, value: Value) -> &Array {
        self.values[value].as_ref().expect("a value lives until its last reader")
    }

    fn sites(&self, value: Value) -> Option<&Arc<SiteSet>> {
        let Kind::Rows { level, .. } = self.network.graph.values[value] else { return None };
        self.levels[level].as_ref()
    }

    fn empty(&self, value: Value) -> Result<Array> {
        let shape = match &self.network.graph.values[value] {
            Kind::Rows { channels, .. } => vec![self.sites(value).expect("its sites are made").list.rows(), *channels],
            Kind::Dense(sizes) => [&[self.batch_size], &sizes[..]].concat(),
        };
        self.queue.empty(self.network.dtype, &shape)
    }

    /// Makes the node's output sites too, unless an earlier node has.
    fn map(&mut self, node: &Node, window: &Window, number: usize) -> Result<KernelMap> {
        if let Some(map) = &self.maps[number] {
            return Ok(map.clone());
        }
        let (input, window) = (self.sites(node.inputs[0]).expect("its input is sparse").clone(), window.raw());
        let branch = FIRST_MAPS + self.maps_built % MAP_BRANCHES;
        self.maps_built += 1;
        self.branches.switch(self.queue, SITES, SITES)?;
        let output = self.sites(node.output).cloned().map_or_else(|| input.after(self.queue, &window, None), Ok)?;
        self.branches.switch(self.queue, branch, SITES)?;
        let map = output.map_from(&input, self.queue, &window, false)?;
        self.branches.switch(self.queue, LAYERS, branch)?;
        self.levels[self.network.graph.rows(node.output)?.0] = Some(output);
        Ok(self.maps[number].insert(map).clone())
    }

    fn layer(
        &mut self,
        node: &Node,
        weights: &Weights,
        map: Option<usize>,
        kept: Option<(&mut Option<PackedWeights>, Option<&Exec>)>,
    ) -> Result<Array> {
        let map = node.op.window().zip(map).map(|(window, number)| self.map(node, window, number)).transpose()?;
        let (input, exec) = (self.value(node.inputs[0]), &self.queue.exec);
        if let Some(view) = self.as_view(node, input) {
            return Ok(view);
        }
        let (output, residual) =
            (self.empty(node.output)?, node.finish.residual.map(|value| self.value(value).clone()));
        match (&node.op, &map) {
            (_, Some(map)) => self.gather(node, weights, map, [input, &output], &residual, kept),
            (Op::Concat, _) => self.join(node, &output),
            (Op::GlobalPool { .. } | Op::ToDense, _) => self.leave_sites(node, input, &output),
            _ => {
                let [scale, bias, residual] =
                    [&weights.scale, &weights.bias, &residual].map(|array| array.as_ref().map(|it| *it.tensor()));
                let copy = Pointwise::copy(input.tensor(), output.reshaped(input.tensor().shape()).tensor());
                run(Pointwise { scale, bias, residual, function: node.finish.function, ..copy }, exec)
            }
        }?;
        Ok(output)
    }

    fn as_view(&self, node: &Node, input: &Array) -> Option<Array> {
        let tensor = input.tensor();
        match &node.op {
            Op::Reshape(sizes) if tensor.is_row_major() => {
                Some(input.reshaped(&[&[self.batch_size], &sizes[..]].concat()))
            }
            Op::Transpose(order) => {
                let axes = [0].into_iter().chain(order.iter().map(|axis| axis + 1));
                let (shape, strides): (Vec<_>, Vec<_>) =
                    axes.map(|at| (tensor.shape()[at], tensor.strides()[at])).unzip();
                Some(input.view(tensor.dtype, 0, &shape, &strides))
            }
            _ => None,
        }
    }

    /// A convolution or a pool.
    fn gather(
        &self,
        node: &Node,
        weights: &Weights,
        map: &KernelMap,
        tensors: [&Array; 2],
        residual: &Option<Array>,
        kept: Option<(&mut Option<PackedWeights>, Option<&Exec>)>,
    ) -> Result<()> {
        let (exec, function, [features, output]) = (&self.queue.exec, node.finish.function, tensors.map(Array::raw));
        let map =
            &tenon_sparse_map { data: map.memory.address() as _, bytes: map.memory.tensor().count(), state: map.state };
        let epilogue = &tenon_epilogue {
            scale: Array::raw_or_null(&weights.scale),
            bias: Array::raw_or_null(&weights.bias),
            residual: Array::raw_or_null(residual),
            negative_slope: function.constants[0].into(),
            activation: function.in_epilogue().expect("no other is fused"),
            ..Growable::new()
        };
        let groups = match node.op {
            Op::Conv { groups, .. } => groups as i64,
            Op::Pool { reduction, .. } => {
                let args = tenon_sparse_pool_args { map, features, output, epilogue, reduction, ..Growable::new() };
                // SAFETY: every pointer is to a local or to a live array.
                return unsafe { Pool::check(&args) }?.run_on_any_sites(exec);
            }
            _ => unreachable!("only these have a map"),
        };
        let weight = Array::raw_or_null(&weights.weight);
        let args = tenon_sparse_conv_args { map, features, weight, output, epilogue, groups, ..Growable::new() };
        // SAFETY: every pointer is to a local or to a live array.
        let conv = unsafe { Conv::check(&args) }?;
        match kept {
            Some((slot, Some(lasting))) => {
                Plan::new(conv, exec).and_then(|plan| plan.run_packed(exec, slot.insert(plan.pack(lasting)?)))
            }
            Some((Some(packed), None)) => Plan::new(conv, exec)?.run_packed(exec, packed),
            _ => conv.run_on_any_sites(exec),
        }
    }

    fn join(&self, node: &Node, output: &Array) -> Result<()> {
        let (dtype, strides, mut first) = (self.network.dtype, output.tensor().strides(), 0);
        for part in node.inputs.iter().map(|&value| self.value(value).tensor()).filter(|part| !part.is_empty()) {
            let columns = output.view(dtype, first * dtype.size(), part.shape(), strides);
            run(Pointwise::copy(part, columns.tensor()), &self.queue.exec)?;
            first += part.shape()[1];
        }
        Ok(())
    }

    /// A global pool or a dense form.
    fn leave_sites(&self, node: &Node, input: &Array, output: &Array) -> Result<()> {
        let (sites, exec) = (&self.sites(node.inputs[0]).expect("its input is sparse").list.raw(), &self.queue.exec);
        let own = self.frame.report().is_none().then(|| Frame::no_wait(self.queue, Vec::new(), 1.0)).transpose()?;
        let report = own.as_ref().unwrap_or(self.frame).report().expect("one of them has it").raw();
        let (features, output) = (input.raw(), output.raw());
        let check = || own.as_ref().map_or(Ok(()), |own| own.check(self.queue).map(drop));
        // SAFETY: every pointer is to a local or to a live array.
        unsafe {
            if let Op::GlobalPool { reduction } = node.op {
                let args =
                    tenon_sparse_global_pool_args { sites, features, output, report, reduction, ..Growable::new() };
                run(GlobalPool::check(&args)?, exec).and_then(|()| check())
            } else {
                let args = tenon_sparse_dense_args { sites, features, dense: output, report, ..Growable::new() };
                run(ToDense::check(&args)?, exec)?;
                check().or_else(|fault| ToDense::check(&args)?.recover(exec, fault))
            }
        }
    }
}
