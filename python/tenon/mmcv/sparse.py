"""mmcv's sparse layers, which are those of spconv 1.x."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tenon.spconv import conv, pool
from tenon.spconv._maps import Kind, Sizes


class SparseConvolution(conv.SparseConvolution):
    """Its weight is [*kernel_size, C, Co]. A one-tap layer keeps its sites, whatever its stride."""

    # mmdetection3d reads this as mmcv's layout.
    _version = 1

    def __init__(self, *arguments: Any, fused_bn: bool = False, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.groups != 1:
            raise ValueError(f"groups is {self.groups}; mmcv's layers have none, but tenon.spconv's do")
        if self.subm and any(size > 1 and gap > 1 for size, gap in zip(self.kernel_size, self.dilation, strict=True)):
            raise ValueError("mmcv pads a dilated submanifold layer off centre; use tenon.spconv's, which centres it")
        self.conv1x1 = math.prod(self.kernel_size) == 1
        self.weight = nn.Parameter(self.weight.detach().movedim(0, -1).contiguous())

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _kind(self) -> Kind:
        return Kind.SUBMANIFOLD if self.conv1x1 else super()._kind()

    def _weight_by_taps(self) -> Tensor:
        return self.weight.movedim(-1, 0)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        nn.Module._load_from_state_dict(self, *arguments)


class SparseConv2d(conv._Regular, SparseConvolution):
    _axes = 2


class SparseConv3d(conv._Regular, SparseConvolution):
    _axes = 3


class SparseConv4d(conv._Regular, SparseConvolution):
    _axes = 4


class SubMConv2d(conv._Submanifold, SparseConvolution):
    _axes = 2


class SubMConv3d(conv._Submanifold, SparseConvolution):
    _axes = 3


class SubMConv4d(conv._Submanifold, SparseConvolution):
    _axes = 4


class SparseConvTranspose2d(conv._Transposed, SparseConvolution):
    _axes = 2


class SparseConvTranspose3d(conv._Transposed, SparseConvolution):
    _axes = 3


class SparseInverseConv2d(conv._Inverse, SparseConvolution):
    _axes = 2


class SparseInverseConv3d(conv._Inverse, SparseConvolution):
    _axes = 3


class _MaxPool(pool._MaxPool):
    def __init__(self, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1) -> None:
        super().__init__(kernel_size, stride, padding, dilation)


class SparseMaxPool2d(_MaxPool):
    _axes = 2


class SparseMaxPool3d(_MaxPool):
    _axes = 3


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of ``shape``, with ``updates`` added at ``indices`` [..., leading axes]."""
    return updates.new_zeros(shape).index_put(indices.long().unbind(-1), updates, accumulate=True)
