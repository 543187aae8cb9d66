"""The scenes and encoders that the sparse benchmark and tests share, for Tenon and spconv alike."""

import math
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tenon
import torch
from torch import Tensor, nn


class Scene(NamedTuple):
    scan: str
    columns: int
    copies: int
    voxel_size: tuple[float, float, float]
    origin: tuple[float, float, float]
    shape: tuple[int, int, int]

    def points(self) -> Tensor:
        """[copies, N, 3]. Copy b is turned by 0.3 b radians about z."""
        path = Path(os.environ.get("TENON_DATA", "../shared/data"), "clouds", self.scan)
        points = torch.from_numpy(np.fromfile(path, np.float32)).view(-1, self.columns)[:, :3]
        turns = [(math.cos(0.3 * copy), math.sin(0.3 * copy)) for copy in range(self.copies)]
        return torch.stack([points @ torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) for cos, sin in turns])

    def voxels(self) -> Tensor:
        """In the order in which the scan first reaches them."""
        turned = self.points()
        upper = [
            low + size * cells for low, size, cells in zip(self.origin, self.voxel_size, self.shape[::-1], strict=True)
        ]
        offsets = torch.arange(self.copies + 1) * turned.shape[1]
        return tenon.voxelize(
            turned.flatten(0, 1), self.voxel_size, [*self.origin, *upper], batch_offsets=offsets, max_points=1
        ).coordinates


LIDAR = Scene("smallgicp_source.bin", 4, 1, (0.075, 0.075, 0.2), (-54, -54, -5), (41, 1440, 1440))
LIDAR_X8 = LIDAR._replace(copies=8)
ROOM_X4 = Scene("pcl_room_scan1.bin", 3, 4, (0.04, 0.04, 0.04), (-20, -20, -2), (100, 1000, 1000))


def encoder(spconv: Any, network: str, residuals: bool = True) -> nn.Module:
    """SECOND's or CenterPoint's, with mmdetection3d's names, from the modules of ``spconv``. Weights are random."""

    def norm(width: int) -> nn.Module:
        layer = nn.BatchNorm1d(width, eps=1e-3)
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(tensor + 0.1 * torch.randn(width))
        return layer

    def same(channels: int, width: int, level: int) -> Any:
        return spconv.SubMConv3d(channels, width, 3, bias=False, indice_key=f"subm{level}")

    def module(conv: Any) -> Any:
        return spconv.SparseSequential(conv, norm(conv.out_channels), nn.ReLU(inplace=True))

    class Block(spconv.SparseModule):  # type: ignore[misc]
        def __init__(self, width: int, level: int) -> None:
            super().__init__()
            self.conv1, self.bn1 = same(width, width, level), norm(width)
            self.conv2, self.bn2 = same(width, width, level), norm(width)

        def forward(self, x: Any) -> Any:
            y = self.conv1(x)
            y = self.conv2(y.replace_feature(self.bn1(y.features).relu_()))
            return y.replace_feature(
                (self.bn2(y.features).add_(x.features) if residuals else self.bn2(y.features)).relu_()
            )

    second = network == "second"
    widths = [16, 32, 64, 64 if second else 128]
    stages: list[list[Any]] = [[] for _ in widths]
    for level, width in enumerate(widths):
        if level > 0:
            down = spconv.SparseConv3d(
                widths[level - 1], width, 3, 2, (int(level < 3), 1, 1), bias=False, indice_key=f"down{level}"
            )
            stages[level if second else level - 1].append(module(down))
        for _ in range(1 if second and level == 0 else 2):
            stages[level].append(module(same(width, width, level)) if second else Block(width, level))
    layers = OrderedDict(
        (f"encoder_layer{index}", spconv.SparseSequential(*stage)) for index, stage in enumerate(stages, 1)
    )
    last = spconv.SparseConv3d(widths[-1], 128, (3, 1, 1), (2, 1, 1), bias=False, indice_key="down4")
    parts = OrderedDict(
        conv_input=module(same(4, 16, 0)), encoder_layers=spconv.SparseSequential(layers), conv_out=module(last)
    )
    model: nn.Module = spconv.SparseSequential(parts)
    for weight in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        # Large enough for the signal to outlast the depth, so that a wrong early layer shows in the result.
        nn.init.normal_(weight, std=0.4 / math.sqrt(weight.shape[-1]))
    return model.eval()


def on_the_cpu(model: nn.Module) -> nn.Module:
    """Makes a spconv model choose its CPU algorithm, which a CUDA build of spconv does not."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "algo")]
    for layer in layers:
        layer.algo = type(layer.algo).Native
    return model


def by_coordinate(x: Any) -> tuple[Tensor, Tensor]:
    """The indices and features of a sparse tensor, sorted by index."""
    indices = x.indices.cpu()
    order = torch.from_numpy(np.lexsort(indices.numpy().T[::-1]))
    return indices[order], x.features.cpu()[order]
