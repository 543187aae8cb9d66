//! ONNX's own operators, as they apply to a sparse tensor's features or to a dense result.

use tenon_core::{Error, Result, require, supported};

use super::reader::Reader;
use crate::graph::{Constant, Finish, Graph, Op, Value, Window, count};
use crate::params::*;

pub fn translate(node: Reader, graph: &mut Graph) -> Result<Value> {
    let (mut inputs, mut finish) = (vec![node.value(0)?], Finish::default());
    let op = match node.node.op_type.as_str() {
        "Identity" => return Ok(inputs[0]),
        "Add" | "QuantAdd" => {
            finish.residual = Some(node.value(1)?);
            Op::Pointwise
        }
        "BatchNormalization" => {
            finish = batch_norm(node)?;
            Op::Pointwise
        }
        "Concat" => {
            supported!([1, -1].contains(&node.int("axis", 0)), "only channels can be joined");
            inputs = (0..node.node.input.len()).map(|input| node.value(input)).collect::<Result<_>>()?;
            Op::Concat
        }
        "Gemm" => {
            finish.bias = node.optional(2)?;
            linear(node, graph.dimensions)?
        }
        "Reshape" => {
            reshape(&node.numbers(1)?.iter().map(|&size| size as i64).collect::<Vec<_>>(), 0, graph, inputs[0])?
        }
        "Transpose" => transpose(node.ints("perm"))?,
        _ => {
            finish.function = activation(node)?;
            Op::Pointwise
        }
    };
    graph.push(&node.node.name, op, &inputs, finish, None)
}

fn activation(node: Reader) -> Result<Function> {
    let with_alpha = |code, usual| Function { code, constants: [node.float("alpha", usual), 0.0] };
    Ok(match node.node.op_type.as_str() {
        "Relu" => Function::plain(FUNCTION_RELU),
        "LeakyRelu" => with_alpha(FUNCTION_LEAKY_RELU, 0.01),
        "Elu" => with_alpha(FUNCTION_ELU, 1.0),
        "Selu" if node.node.attribute.is_empty() => Function::plain(FUNCTION_SELU),
        "Sigmoid" => Function::plain(FUNCTION_SIGMOID),
        "Tanh" => Function::plain(FUNCTION_TANH),
        "Gelu" if node.text("approximate") == "tanh" => Function::plain(FUNCTION_GELU_BY_TANH),
        "Gelu" => Function::plain(FUNCTION_GELU),
        "HardSwish" => Function::plain(FUNCTION_HARD_SWISH),
        "Softplus" => Function::plain(FUNCTION_SOFTPLUS),
        "Mish" => Function::plain(FUNCTION_MISH),
        "Clip" if node.node.attribute.is_empty() => {
            let bound = |input, usual| Ok(node.optional(input)?.and_then(|it| it.first().copied()).unwrap_or(usual));
            let high = bound(2, f32::INFINITY)?;
            Function { code: FUNCTION_CLIP, constants: [bound(1, f32::NEG_INFINITY)?.min(high), high] }
        }
        _ => return Err(Error::Unsupported("Tenon does not run this operator".into())),
    })
}

fn batch_norm(node: Reader) -> Result<Finish> {
    supported!(node.int("training_mode", 0) == 0, "it is in training mode");
    let [gamma, beta, mean, variance] = [node.numbers(1)?, node.numbers(2)?, node.numbers(3)?, node.numbers(4)?];
    require!([&beta, &mean, &variance].iter().all(|it| it.len() == gamma.len()), "its four constants differ in length");
    let epsilon = f64::from(node.float("epsilon", 1e-5));
    let scale = |channel: usize| gamma[channel] / (variance[channel] + epsilon).sqrt();
    Ok(Finish {
        scale: Some((0..gamma.len()).map(|channel| scale(channel) as f32).collect()),
        bias: Some((0..gamma.len()).map(|channel| (beta[channel] - mean[channel] * scale(channel)) as f32).collect()),
        ..Finish::default()
    })
}

/// A convolution of one tap, so that it takes an epilogue too.
fn linear(node: Reader, dimensions: usize) -> Result<Op> {
    let is_plain = [node.int("transA", 0), node.int("transB", 0)] == [0, 1]
        && [node.float("alpha", 1.0), node.float("beta", 1.0)] == [1.0; 2];
    supported!(is_plain, "it must have transB = 1, and no other setting");
    let Constant { shape, values } = node.constant(1)?;
    require!(shape.len() == 2, "its weight has shape {shape:?}; it must be [outputs, channels]");
    let shape = [&shape[..1], &vec![1; dimensions], &shape[1..]].concat();
    Ok(Op::Conv { window: Window::one_tap(dimensions), weight: Constant { shape, values }, groups: 1 })
}

/// `batch` is what stands for the batch axis, beside -1. One other size may be -1.
pub fn reshape(wanted: &[i64], batch: i64, graph: &Graph, input: Value) -> Result<Op> {
    let keeps_batch = wanted.len() <= 8 && wanted.first().is_some_and(|first| [batch, -1].contains(first));
    supported!(keeps_batch, "it must keep the batch as the first of a few axes");
    require!(wanted.iter().filter(|&&size| size < 0).count() <= 1, "its shape is {wanted:?}; only one size can be -1");
    let known: Vec<_> = wanted[1..].iter().filter(|&&size| size >= 0).map(|&size| size as usize).collect();
    let rest = count(graph.dense(input)?) / count(&known).max(1);
    Ok(Op::Reshape(wanted[1..].iter().map(|&size| if size < 0 { rest } else { size as usize }).collect()))
}

pub fn transpose(order: &[i64]) -> Result<Op> {
    supported!(order.first() == Some(&0), "it must keep the batch as the first axis");
    Ok(Op::Transpose(order[1..].iter().map(|&axis| (axis as usize).wrapping_sub(1)).collect()))
}
