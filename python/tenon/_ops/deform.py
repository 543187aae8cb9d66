"""Deformable convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._autograd import (
    Optional,
    activated,
    activation_code,
    cast_to,
    differentiable,
    either,
    needs_gradient,
    region_type,
    with_residual,
)
from tenon._dispatch import bias_gradient, epilogue, gradients_like, kernel, operator, sizes
from tenon._host import any_autocast
from tenon._native import bind
from tenon.errors import Error

Ints = Sequence[int]
_FORWARD, _BACKWARD = bind("deform_conv2d_forward"), bind("deform_conv2d_backward")


def _pair(name: str, values: Ints) -> Ints:
    if len(values) == 2:
        return values
    if len(values) != 1:
        raise Error(f"deform_conv2d: {name} is {list(values)}; it must be (height, width)")
    return values[0], values[0]


def _fields(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Optional, stride: Ints, padding: Ints, dilation: Ints
) -> tuple[dict[str, Any], Ints]:
    """And the output's shape. The group counts follow from the shapes, as in torchvision."""
    (batch, channels, _, _), (_, shifts, height, width) = sizes(input, 4), sizes(offset, 4)
    outputs, group_channels, kernel_height, kernel_width = sizes(weight, 4)
    before = after = padding
    if not len(stride) == len(padding) == len(dilation) == 2:
        stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
        before, after = (padding[:2], padding[2:]) if len(padding) == 4 else (_pair("padding", padding),) * 2
    fields = {
        "input": input,
        "weight": weight,
        "offset": offset,
        "mask": mask,
        "stride": stride,
        "pad_begin": before,
        "pad_end": after,
        "dilation": dilation,
        "groups": channels // (group_channels or 1) or 1,
        "offset_groups": shifts // (2 * kernel_height * kernel_width or 1) or 1,
    }
    return fields, (batch, outputs, height, width)


def _laid_out_like(input: Tensor, shape: Ints) -> Tensor:
    if input.is_contiguous() or input.dim() != 4 or not 0 < input.stride(1) < input.stride(3):
        return input.new_empty(*shape)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last)


@kernel(
    "_deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? mask, int[] stride, int[] padding, "
    "int[] dilation, Tensor? scale, Tensor? bias, Tensor? residual, int activation, float negative_slope) -> Tensor",
    lambda input, *rest: _laid_out_like(input, _fields(input, *rest[:6])[1]),
)
def _forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Optional,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    scale: Optional,
    bias: Optional,
    residual: Optional,
    activation: int,
    negative_slope: float,
) -> Tensor:
    fields, shape = _fields(input, offset, weight, mask, stride, padding, dilation)
    output = _laid_out_like(input, shape)
    _FORWARD(
        input.get_device(), fields, output=output, epilogue=epilogue(scale, bias, residual, activation, negative_slope)
    )
    return output


def _gradients(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Optional, *rest: Any
) -> tuple[Any, ...]:
    return *gradients_like(rest[-1], input, offset, weight, mask), bias_gradient(rest[-1][4], grad)


@kernel(
    "_deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, Tensor? mask, int[] stride, "
    "int[] padding, int[] dilation, bool[5] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _gradients,
)
def _backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Optional, *rest: Any
) -> tuple[Any, ...]:
    """The weight, and so its gradient, may be float32 beside a half type."""
    results = _gradients(grad, input, offset, weight, mask, *rest)
    named = zip(("grad_input", "grad_offset", "grad_weight", "grad_mask", "grad_bias"), results, strict=True)
    forward, _ = _fields(input, offset, weight.to(input.dtype), mask, *rest[:3])
    _BACKWARD(input.get_device(), dict(named), forward=forward, grad_output=grad)
    return results


def real_mask(mask: Optional) -> Optional:
    """None for torchvision's placeholder."""
    return None if mask is not None and mask.dim() == 2 and mask.shape[1] <= 1 else mask


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    """In at least float32: its gradient may not fit a half type where those of its factors do."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) * scale[:, None, None, None]


@operator(
    "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, "
    "int[] padding=[0, 0], int[2] dilation=1, Tensor? mask=None, Tensor? scale=None, Tensor? residual=None, "
    'str activation="none", float negative_slope=0.01) -> Tensor'
)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Optional = None,
    scale: Optional = None,
    residual: Optional = None,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    code, master, mask = activation_code(activation), weight, real_mask(mask)
    if any_autocast() and region_type(input):
        # As in torchvision, the result keeps the input's type.
        offset, master, mask, scale, bias = (either(input.dtype, x) for x in (offset, weight, mask, scale, bias))
        weight, residual = cast_to(input.dtype, weight), cast_to(input.dtype, residual)
    if not needs_gradient(input, offset, master, mask, scale, bias, residual):
        return _forward(
            input, offset, weight, mask, stride, padding, dilation, scale, bias, residual, code, negative_slope
        )
    sums = _forward(input, offset, weight, mask, stride, padding, dilation, scale, bias, None, 0, 0.0)
    saved = input, offset, master if scale is None else _scaled(master, scale), mask

    def rule(incoming: Tensor, kept: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Optional]:
        return _backward(incoming, *kept, stride, padding, dilation, wanted)

    sums = differentiable("deform_conv2d", sums, (*saved, bias), saved, rule)
    return activated(with_residual(sums, residual), activation, negative_slope)
