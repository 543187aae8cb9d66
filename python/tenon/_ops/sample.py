"""Reading a feature map at points."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tenon._autograd import differentiable
from tenon._dispatch import gradients_like, kernel, operator, sizes
from tenon._native import bind
from tenon.errors import Error

_FORWARD, _BACKWARD = bind("deform_sample_forward"), bind("deform_sample_backward")


def _output(input: Tensor, points: Tensor, size: int) -> Tensor:
    batch, channels, *_ = sizes(input, 4)
    return input.new_empty(batch, sizes(points, 3)[1], channels, size, size)


@kernel("_sample(Tensor input, Tensor points, int size) -> Tensor", _output)
def _forward(input: Tensor, points: Tensor, size: int) -> Tensor:
    output = _output(input, points, size)
    _FORWARD(input.get_device(), input=input, points=points, output=output)
    return output


@kernel(
    "_sample_backward(Tensor grad, Tensor input, Tensor points, bool[2] wanted) -> (Tensor, Tensor)",
    lambda _, input, points, wanted: gradients_like(wanted, input, points),
)
def _backward(grad: Tensor, input: Tensor, points: Tensor, wanted: Sequence[bool]) -> tuple[Any, ...]:
    results, forward = gradients_like(wanted, input, points), {"input": input, "points": points}
    _BACKWARD(input.get_device(), forward=forward, grad_output=grad, grad_input=results[0], grad_points=results[1])
    return results


def _patches(input: Tensor, points: Tensor, size: int) -> Tensor:
    if size < 1:
        raise Error(f"the patch size is {size}; it must be at least 1")
    if input.dim() == 3 and points.dim() == 2:
        return _patches(input[None], points[None], size).squeeze(0)
    inputs = input, points
    return differentiable(
        "sampling",
        _forward(input, points, size),
        inputs,
        inputs,
        lambda incoming, saved, wanted: _backward(incoming, saved[0], saved[1], wanted),
    )


sample_patches = operator("sample_patches(Tensor input, Tensor points, int size) -> Tensor")(_patches)


@operator("sample_points(Tensor input, Tensor points) -> Tensor")
def sample_points(input: Tensor, points: Tensor) -> Tensor:
    return _patches(input, points, 1).flatten(-3)
