"""Writes heights.onnx: a small, untrained backbone from points (x, y, z, intensity) to a bird's-eye map."""

from pathlib import Path

import tenon
import tenon.spconv as spconv
import torch
from torch import Tensor, nn

VOXELS = {"voxel_size": [0.1, 0.1, 0.5], "point_range": [-40, -40, -3, 40, 40, 3], "max_points": 5}


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = spconv.SparseSequential(
            *(spconv.SubMConv3d(4, 8, 3, bias=False), nn.BatchNorm1d(8), nn.ReLU()),
            *(spconv.SparseConv3d(8, 8, 3, 2, 1, bias=False), nn.BatchNorm1d(8), nn.ReLU()),
            *(spconv.SparseConv3d(8, 4, (3, 1, 1), (3, 1, 1)), nn.Sigmoid()),
        )

    def forward(self, features: Tensor, indices: Tensor) -> Tensor:
        volume: Tensor = self.layers(spconv.SparseConvTensor(features, indices, [12, 800, 800], 1)).dense()
        return volume.flatten(1, 2)


if __name__ == "__main__":
    torch.manual_seed(0)
    example = tenon.voxelize(torch.randn(100, 4), **VOXELS)[:2]
    tenon.export(Backbone().eval(), example, Path(__file__).with_name("heights.onnx"), voxels=VOXELS)
