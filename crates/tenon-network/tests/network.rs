//! The passes, one by one, and the importer on damaged files. The Python tests compare results with PyTorch and spconv.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Error, Exec};
use tenon_network::graph::*;
use tenon_network::onnx::import;
use tenon_network::params::*;
use tenon_network::passes::*;
use tenon_network::run::{Input, Network};
use tenon_runtime::{Context, Queue};
use tenon_sparse::ffi::TENON_SPARSE_REGULAR;
use tenon_testkit::{Rng, seeds};

const FILE: &[u8] = include_bytes!("../../../tests/formats/network-v1.onnx");

/// Of one channel on a line.
struct Builder(Graph);

impl Builder {
    fn new() -> Self {
        Self(Graph::new(DType::F32, 1, 1, [64, 0, 0, 0]).unwrap())
    }

    fn conv(&mut self, input: Value, stride: i64, bias: Option<f32>) -> Value {
        let plain = Window { kernel: [3, 0, 0, 0], ..Window::one_tap(1) };
        let window =
            if stride == 1 { plain } else { Window { kind: TENON_SPARSE_REGULAR, stride: [stride, 0, 0, 0], ..plain } };
        let op = Op::Conv { window, weight: Constant { shape: vec![1, 3, 1], values: vec![1.0; 3] }, groups: 1 };
        self.0.push("conv", op, &[input], Finish { bias: bias.map(|it| vec![it]), ..Finish::default() }, None).unwrap()
    }

    fn then(&mut self, input: Value, finish: Finish) -> Value {
        self.0.push("pointwise", Op::Pointwise, &[input], finish, None).unwrap()
    }

    fn returning(mut self, values: &[Value]) -> Graph {
        self.0.outputs = values.iter().map(|&value| Output { name: "out".into(), value, sparse: true }).collect();
        self.0
    }
}

fn norm(scale: f32, bias: f32) -> Finish {
    Finish { scale: Some(vec![scale]), bias: Some(vec![bias]), ..Finish::default() }
}

fn function(code: i32) -> Finish {
    Finish { function: Function::plain(code), ..Finish::default() }
}

fn plus(other: Value) -> Finish {
    Finish { residual: Some(other), ..Finish::default() }
}

fn finishes(graph: &Graph) -> Vec<Finish> {
    graph.nodes.iter().map(|node| node.finish.clone()).collect()
}

#[test]
fn unused_layers_are_dropped() {
    let mut b = Builder::new();
    let (kept, unused) = (b.conv(0, 1, None), b.conv(0, 2, None));
    b.then(unused, norm(1.0, 1.0));
    let mut graph = b.returning(&[kept]);
    drop_unused(&mut graph);
    assert_eq!(graph.nodes.iter().map(|node| node.output).collect::<Vec<_>>(), [kept]);
}

#[test]
fn norms_fold_into_the_layer_before_unless_its_result_is_needed() {
    for (bias, shared, expected) in [
        (Some(1.0), false, vec![norm(10.0, 32.0)]),
        (None, false, vec![norm(10.0, 22.0)]),
        (None, true, vec![Finish::default(), norm(10.0, 22.0)]),
    ] {
        let mut b = Builder::new();
        let sums = b.conv(0, 1, bias);
        let first = b.then(sums, norm(2.0, 3.0));
        let second = b.then(first, norm(5.0, 7.0));
        let mut graph = b.returning(&[second, if shared { sums } else { 0 }]);
        fold_norms(&mut graph);
        assert_eq!(finishes(&graph), expected);
    }
}

#[test]
fn a_norm_does_not_fold_across_an_activation() {
    let mut b = Builder::new();
    let sums = b.conv(0, 1, None);
    let active = b.then(sums, function(FUNCTION_RELU));
    let last = b.then(active, norm(2.0, 3.0));
    let mut graph = b.returning(&[last]);
    optimise(&mut graph);
    assert_eq!(finishes(&graph), [function(FUNCTION_RELU), norm(2.0, 3.0)]);
}

#[test]
fn a_fused_layer_runs_after_the_branch_that_it_adds() {
    let mut b = Builder::new();
    let (main, shortcut) = (b.conv(0, 2, None), b.conv(0, 2, None));
    let sum = b.then(main, plus(shortcut));
    let active = b.then(sum, function(FUNCTION_RELU));
    let last = b.then(active, function(FUNCTION_TANH));
    let mut graph = b.returning(&[last]);
    fuse_epilogues(&mut graph);
    let fused = Finish { residual: Some(shortcut), ..function(FUNCTION_RELU) };
    assert_eq!(finishes(&graph), [Finish::default(), fused, function(FUNCTION_TANH)]);
    assert_eq!(graph.nodes.iter().map(|node| node.output).collect::<Vec<_>>(), [shortcut, active, last]);
}

#[test]
fn layers_with_one_window_on_one_level_share_a_map() {
    let mut b = Builder::new();
    let last = [1, 1, 2, 1, 1].into_iter().fold(0, |value, stride| b.conv(value, stride, None));
    let steps = share_maps(&b.returning(&[last, 2]));
    assert_eq!(
        steps.iter().map(|step| (step.map.unwrap(), step.ends_map)).collect::<Vec<_>>(),
        [(0, false), (0, true), (2, true), (3, false), (3, true)]
    );
    assert_eq!(
        steps.iter().map(|step| step.ends.clone()).collect::<Vec<_>>(),
        [vec![0], vec![1], vec![], vec![3], vec![4]]
    );
}

#[test]
fn every_cut_file_is_refused() {
    assert!(import(FILE.into()).is_ok());
    for length in 0..FILE.len() {
        let refusal = import(FILE[..length].into()).unwrap_err();
        assert!(refusal.to_string().contains("cut"), "{length} bytes: {refusal}");
    }
}

/// A panic fails it. A graph with a small grid also runs, to show that the importer lets nothing unsound through.
#[test]
fn a_file_with_changed_bytes_is_refused_or_runs() {
    // SAFETY: nothing is lent, and the context outlives the queue.
    let (context, settings) =
        unsafe { (Context::new(Device::Cpu, None).unwrap(), Exec::read(&Growable::new()).unwrap()) };
    // SAFETY: as above.
    let queue = Queue::new(&unsafe { context.lend(&settings) }.unwrap(), Device::Cpu).unwrap();
    let points: Vec<f32> = (0..60).map(|at| (at * 7 % 40) as f32 / 10.0 - 2.0).collect();
    let points = queue.upload(DType::F32, &[20, 3], bytemuck::cast_slice(&points)).unwrap();
    let (mut ran, mut refused) = (0, 0);
    for seed in seeds(20_000) {
        let (rng, mut file) = (&mut Rng::with_seed(seed), FILE.to_vec());
        for _ in 0..rng.usize(1..4) {
            let (at, byte) = (rng.usize(..file.len()), [rng.u8(..), rng.u8(..8)][rng.usize(..2)]);
            file[at] = byte;
        }
        let outcome = import(file).and_then(|graph| {
            let network = Network::new(graph, &queue.exec, Device::Cpu, None, 1.25)?;
            network.run(&queue, &Input::points(&network, &queue, *points.tensor(), None, 0)?, false)
        });
        match outcome {
            Ok(_) => ran += 1,
            Err(Error::Invalid(_) | Error::Unsupported(_) | Error::OutOfMemory { .. }) => refused += 1,
            Err(other) => panic!("seed {seed}: {other}"),
        }
    }
    assert!(seeds(2).count() == 1 || (ran > 1000 && refused > 1000), "{ran} ran and {refused} were refused");
}
