"""The convolution modules, with ocnn's constructors and parameters. ``method`` and ``max_buffer`` are ignored."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tenon._ops import sparse
from tenon.ocnn._maps import AnyOctree, copy_rows, kernel_map, kernel_of, layer_kernel


class _Convolution(nn.Module):
    _transposed = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sequence[int], stride: int, nempty: bool, use_bias: bool
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.stride, self.nempty, self.use_bias = (
            in_channels,
            out_channels,
            stride,
            nempty,
            use_bias,
        )
        self.kernel_size = list(kernel_of(kernel_size, stride))
        self.kernel, self.kdim = "".join(map(str, self.kernel_size)), math.prod(self.kernel_size)

    def _expect_channels(self, data: Tensor) -> None:
        if data.dim() != 2 or data.shape[1] != self.in_channels:
            raise ValueError(f"data has shape {list(data.shape)}; this layer takes [rows, {self.in_channels}]")

    def _convolve(self, data: Tensor, octree: AnyOctree, depth: int, weights: Tensor, bias: Tensor | None) -> Tensor:
        has_empty_parents, fine = self.stride == 2 and not self.nempty, depth + self._transposed * (self.stride - 1)
        kernel = layer_kernel(self)
        through = kernel_map(octree, fine, kernel, self.stride, self.nempty, self._transposed)
        if has_empty_parents and self._transposed:
            data = copy_rows(data, octree, depth, from_nempty=False)
        weight = weights.to(data.dtype).unflatten(0, kernel).movedim(3 if self._transposed else 4, 0)
        result = sparse.conv(data, weight, *through, bias)
        return (
            copy_rows(result, octree, depth - 1, from_nempty=True)
            if has_empty_parents and not self._transposed
            else result
        )

    def extra_repr(self) -> str:
        names = ("in_channels", "out_channels", "kernel_size", "stride", "nempty", "use_bias")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names if hasattr(self, name))


class _WithWeights(_Convolution):
    def _add_parameters(self, *channels: int) -> None:
        self.weights = nn.Parameter(torch.empty(self.kdim, *channels))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if self.use_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(6 / (self.kdim * sum(self.weights.shape[1:])))
        nn.init.uniform_(self.weights, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, data: Tensor, octree: AnyOctree, depth: int) -> Tensor:
        self._expect_channels(data)
        return self._convolve(data, octree, depth, self.weights, self.bias if self.use_bias else None)


class OctreeConv(_WithWeights):
    """Its ``weights`` are [taps, C, Co]. At stride 2 it goes to ``depth - 1``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int] = (3,),
        stride: int = 1,
        nempty: bool = False,
        method: str = "triton",
        use_bias: bool = False,
        max_buffer: int = 200_000_000,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, nempty, use_bias)
        self._add_parameters(*((out_channels, in_channels) if self._transposed else (in_channels, out_channels)))


class OctreeDeconv(OctreeConv):
    """Its ``weights`` are [taps, Co, C]. At stride 2 it goes to ``depth + 1``."""

    _transposed = True


class OctreeDWConv(_WithWeights):
    """Its ``weights`` are [taps, 1, C]."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Sequence[int] = (3,),
        stride: int = 1,
        nempty: bool = False,
        use_bias: bool = False,
        max_buffer: int = 200_000_000,
    ) -> None:
        super().__init__(in_channels, in_channels, kernel_size, stride, nempty, use_bias)
        self._add_parameters(1, in_channels)


class OctreeGroupConv(_Convolution):
    """Keeps each group's parameters in ``convs``, as ocnn does, and runs all groups at once."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int] = (3,),
        stride: int = 1,
        nempty: bool = False,
        use_bias: bool = False,
        group: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, nempty, use_bias)
        if group < 1 or in_channels % group or out_channels % group:
            raise ValueError(
                f"group ({group}) must be positive and divide the {in_channels} and {out_channels} channels"
            )
        self.group, widths = group, (in_channels // group, out_channels // group)
        self.convs = nn.ModuleList(
            OctreeConv(*widths, kernel_size, stride, nempty, use_bias=use_bias) for _ in range(group)
        )

    def forward(self, data: Tensor, octree: AnyOctree, depth: int) -> Tensor:
        self._expect_channels(data)
        settings = {(layer_kernel(conv), conv.stride, conv.nempty, conv.use_bias) for conv in self.convs}
        if len(settings) > 1 or any(map(_has_hooks, self.convs)):
            # Pruning and weight norm make a group's weights in a hook, which runs only if it is called.
            return torch.cat(
                [conv(part, octree, depth) for conv, part in zip(self.convs, data.chunk(self.group, 1), strict=True)], 1
            )

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(conv, name) for conv in self.convs], -1)

        first = cast(OctreeConv, self.convs[0])
        return first._convolve(data, octree, depth, joined("weights"), joined("bias") if first.use_bias else None)


def _has_hooks(module: nn.Module) -> bool:
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))
