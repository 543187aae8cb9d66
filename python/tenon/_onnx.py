"""Deformable convolution as ONNX's own ``DeformConv``, of opset 19, for both of PyTorch's exporters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenon._host import is_compiling
from tenon.errors import Error

_OPSET = 19


def is_exporting() -> bool:
    return (is_compiling() or torch._C._get_tracing_state() is not None) and torch.onnx.is_in_onnx_export()


class _Traced(torch.autograd.Function):
    """For the exporter that traces with TorchScript."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Tensor], attributes: dict[str, Any], *inputs: Any) -> Tensor:
        return compute(*inputs)

    @staticmethod
    def symbolic(graph: Any, _compute: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        if graph.opset < _OPSET:
            raise Error(f"ONNX has DeformConv from opset {_OPSET} on; this export has opset_version={graph.opset}")
        return graph.op("DeformConv", *inputs, **{f"{name}_i": value for name, value in attributes.items()})


def deform_conv(
    compute: Callable[..., Tensor],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    window: Sequence[Sequence[int]],
) -> Tensor:
    """``inputs`` are the input, the weight, the offset, the bias and the mask, which ``compute`` takes too."""
    (input, weight, offset, bias, mask), (stride, padding, dilation) = inputs, window
    outputs, group_channels, height, width = map(int, weight.shape)
    attributes: dict[str, Any] = {
        "strides": [*stride, *stride][:2],
        "pads": (list(padding) * 4)[:4],
        "dilations": [*dilation, *dilation][:2],
        "kernel_shape": [height, width],
        "group": int(input.shape[1]) // group_channels,
        "offset_group": int(offset.shape[1]) // (2 * height * width),
    }
    # ONNX wants one type, and no gap before the last input.
    bias = weight.new_zeros(outputs) if bias is None else bias
    given = [x.to(input.dtype) for x in (input, weight, offset, bias, mask) if x is not None]
    if not is_compiling():
        traced: Tensor = _Traced.apply(compute, attributes, *given)  # type: ignore[no-untyped-call]
        return traced
    shape = input.shape[0], outputs, *offset.shape[2:]
    return torch.onnx.ops.symbolic("DeformConv", given, attributes, dtype=input.dtype, shape=shape, version=_OPSET)
