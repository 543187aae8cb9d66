//! A tiny network with a known answer, run once layer by layer and once warmed up.

use tenon_core::DType::{F32, I32};
use tenon_core::{Result, Tensor};
use tenon_runtime::self_test::SelfTest;

use crate::graph::{Constant, Finish, Graph, Op, Output, Window};
use crate::params::{FUNCTION_CLIP, Function};
use crate::run::{DEFAULT_MARGIN, Input, Network};

pub fn run(t: &mut SelfTest) -> Result<()> {
    let mut graph = Graph::new(F32, 1, 1, [8, 0, 0, 0])?;
    let window = Window { kernel: [3, 0, 0, 0], ..Window::one_tap(1) };
    let conv = Op::Conv { window, weight: Constant { shape: vec![1, 3, 1], values: vec![1.0, 2.0, 4.0] }, groups: 1 };
    let sums = graph.push("conv", conv, &[Graph::INPUT], Finish::default(), None)?;
    let clip = Finish { function: Function { code: FUNCTION_CLIP, constants: [0.0, 12.0] }, ..Finish::default() };
    let value = graph.push("clip", Op::Pointwise, &[sums], clip, None)?;
    graph.outputs = vec![Output { name: "output".into(), value, sparse: false }];

    let features = t.tensor(F32, &[3, 1], &[1.0, 3.0, 5.0])?;
    let indices = t.tensor(I32, &[3, 2], &[0.0, 1.0, 0.0, 2.0, 0.0, 6.0])?;
    let network = Network::new(graph, &t.queue.exec, t.queue.device, None, DEFAULT_MARGIN)?;
    // SAFETY: every tensor is the test's or an output that is still held.
    unsafe {
        let (features, indices) = (Tensor::read("features", &features)?, Tensor::read("indices", &indices)?);
        let input = Input::sparse(&network, &t.queue, features, indices, 1)?;
        ["a first frame", "a warmed-up frame"].into_iter().try_for_each(|name| {
            let outputs = network.run(&t.queue, &input, false)?;
            t.expect(name, &*outputs[0].values.raw(), &[12.0, 7.0, 10.0])
        })
    }
}
