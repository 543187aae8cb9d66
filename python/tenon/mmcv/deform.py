"""mmcv's deformable convolutions. Their offsets and masks are laid out as torchvision's; ``im2col_step`` is ignored."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tenon import deform

Sizes = int | Sequence[int]


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Version 2, with a mask. As in mmcv, it computes in the offset's type."""
    channels = weight.shape[1] * groups, 2 * deform_groups * math.prod(weight.shape[2:])
    if (input.shape[1:2], offset.shape[1:2]) != (channels[:1], channels[1:]):
        raise ValueError(
            f"input is {list(input.shape)} and offset {list(offset.shape)}; with groups = {groups} and "
            f"deform_groups = {deform_groups} they need {channels[0]} and {channels[1]} channels"
        )
    mask, bias = (None if x is None else x.to(offset.dtype) for x in (mask, bias))
    return deform.deform_conv2d(
        input.to(offset.dtype), offset, weight.to(offset.dtype), bias, stride, padding, dilation, mask
    )


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Version 1, which has no mask and no bias."""
    _refuse_bias(bias)
    return modulated_deform_conv2d(input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups)


def _refuse_bias(bias: object) -> None:
    if bias is not None and bias is not False:
        raise ValueError("mmcv's DeformConv2d has no bias; use the modulated one, or tenon.DeformConv2d")


class _Layer(deform.DeformConv2d):
    # mmcv's ConvModule reads these.
    transposed, output_padding = False, (0,)
    deform_groups: int

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return modulated_deform_conv2d(
            x, offset, mask, self.weight, self.bias, *window, self.groups, self.deform_groups
        )


class DeformConv2d(_Layer):
    """Version 1, whose offsets are an input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        _refuse_bias(bias)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False)
        self.deform_groups, self.im2col_step = deformable_groups or deform_groups, im2col_step

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, offset, None)


class ModulatedDeformConv2d(_Layer):
    """Version 2, whose offsets and mask are inputs."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bool(bias))
        self.deform_groups = deformable_groups or deform_groups

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def init_weights(self) -> None:
        self.reset_parameters()

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, offset, mask)


class _Pack(_Layer):
    """With a convolution that predicts the offsets, and starts from zero."""

    _version = 2
    _values_per_tap: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        sizes: Any = self.kernel_size, self.stride, self.padding, self.dilation
        self.conv_offset = nn.Conv2d(
            self.in_channels, self.deform_groups * self._values_per_tap * math.prod(self.kernel_size), *sizes
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)


class DeformConv2dPack(_Pack, DeformConv2d):
    """Version 1 as a plain layer: mmcv's "DCN"."""

    _values_per_tap = 2

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x), None)


class ModulatedDeformConv2dPack(_Pack, ModulatedDeformConv2d):
    """Version 2 as a plain layer: mmcv's "DCNv2"."""

    _values_per_tap = 3

    def init_weights(self) -> None:
        self.reset_parameters()
        self.init_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        offset, mask = self.conv_offset(x).split(self.conv_offset.out_channels // 3 * 2, 1)
        return self._convolve(x, offset, mask.sigmoid())
