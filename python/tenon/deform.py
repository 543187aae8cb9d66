"""Deformable convolution with torchvision's signatures."""

import math
from collections.abc import Sequence
from typing import Optional, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from tenon import _onnx
from tenon._autograd import activated, activation_code
from tenon._bridge import deform_plainly
from tenon._host import is_compiling
from tenon._native import address
from tenon._ops import deform as ops

_FORWARD = address("tenon_deform_conv2d_forward")


def _sizes(value: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(value, (int, tuple)):
        return (value, value) if isinstance(value, int) else value
    return tuple(value) if isinstance(value, Sequence) else (value, value)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    """``torchvision.ops.deform_conv2d``, finished as ``activation(scale * sum + bias + residual)``.

    ``padding`` may also be (top, left, bottom, right). ``activation`` is "none", "relu", "leaky_relu", "selu" or
    "silu". Beside half features, ``offset``, ``mask``, ``scale`` and ``bias`` may be float32. The result has the
    input's memory format.
    """
    if isinstance(input, Proxy):
        arguments = input, offset, weight, bias, stride, padding, dilation, mask
        finish = {"scale": scale, "residual": residual, "activation": activation, "negative_slope": negative_slope}
        return cast(Tensor, input.tracer.create_proxy("call_function", deform_conv2d, arguments, finish))
    if scale is None and residual is None and activation == "none" and not is_compiling():
        output = deform_plainly(input, offset, weight, mask, bias, stride, padding, dilation, _FORWARD)
        if output is not None:
            return output
    window = _sizes(stride), _sizes(padding), _sizes(dilation)
    if not _onnx.is_exporting():
        return ops.deform_conv2d(
            input, offset, weight, bias, *window, mask, scale, residual, activation, negative_slope
        )

    def compute(input: Tensor, weight: Tensor, offset: Tensor, bias: Tensor, mask: Tensor | None = None) -> Tensor:
        return ops.deform_conv2d(input, offset, weight, bias, *window, mask)

    activation_code(activation)
    weight = weight if scale is None else weight * scale[:, None, None, None]
    sums = _onnx.deform_conv(compute, (input, weight, offset, bias, ops.real_mask(mask)), window)
    return activated(sums if residual is None else sums + residual, activation, negative_slope)


# TorchScript reads no `|` in PyTorch 2.1, and no keyword-only defaults.
def _scripted(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,  # noqa: UP045
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Optional[Tensor] = None,  # noqa: UP045
    scale: Optional[Tensor] = None,  # noqa: UP045
    residual: Optional[Tensor] = None,  # noqa: UP045
    activation: str = "none",
    negative_slope: float = 0.01,
) -> Tensor:
    result: Tensor = torch.ops.tenon.deform_conv2d(
        input, offset, weight, bias, stride, padding, dilation, mask, scale, residual, activation, negative_slope
    )
    return result


vars(deform_conv2d)["__prepare_scriptable__"] = lambda: _scripted


class DeformConv2d(nn.Module):
    """``torchvision.ops.DeformConv2d``, with the same parameters and initial values."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if groups < 1 or channels % groups:
                raise ValueError(f"{name} is {channels}; groups ({groups}) must be positive and divide it")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = _sizes(kernel_size), _sizes(stride)
        self.padding, self.dilation = _sizes(padding), _sizes(dilation)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(math.prod(self.weight.shape[1:]), 1))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            result: Tensor = torch.ops.tenon.deform_conv2d(
                input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
            )
            return result
        else:
            return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"
