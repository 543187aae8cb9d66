"""Each framework's own models, built as its configurations build them, with a call on a small scan."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

GRID = (41, 96, 96)


class Case(NamedTuple):
    model: nn.Module
    features: Tensor
    call: Callable[[Tensor], Any]
    """From the features to a tensor whose rows do not depend on the order of any new sites."""


def _voxels(channels: int) -> tuple[Tensor, Tensor]:
    """Two samples of a rolling ground."""
    batch, y, x = (torch.rand(2, *GRID[1:]) < 0.3).nonzero().unbind(1)
    z = (12 + 6 * torch.sin(x / 9) + 5 * torch.cos(y / 7 + batch)).long()
    return torch.randn(len(z), channels), torch.stack([batch, z, y, x], 1).int()


def _open_pc_det(name: str, channels: int, read: Callable[[Any], Tensor]) -> Case:
    backbones = importlib.import_module("pcdet.models.backbones_3d")
    model = getattr(backbones, name)({}, channels, np.array([*GRID[:0:-1], GRID[0] - 1]))
    features, indices = _voxels(channels)
    return Case(model, features, lambda x: read(model({"voxel_features": x, "voxel_coords": indices, "batch_size": 2})))


def _encoded(batch: Any) -> Any:
    return batch["encoded_spconv_tensor"].dense()


def _every_scale(batch: Any) -> Tensor:
    return torch.cat([x.dense().flatten() for x in batch["multi_scale_3d_features"].values()])


def _mmdet3d(name: str, read: Callable[[Any], Tensor], **options: Any) -> Case:
    encoders = importlib.import_module("mmdet3d.models.middle_encoders")
    importlib.import_module("mmengine.registry").init_default_scope("mmdet3d")
    model = getattr(encoders, name)(in_channels=4, sparse_shape=list(GRID), **options)
    features, indices = _voxels(4)
    return Case(model, features, lambda x: read(model(x, indices, 2)))


def _pointcept(kind: str, read: Callable[[Any], Tensor], **options: Any) -> Case:
    model = importlib.import_module("pointcept.models").build_model({"type": kind, "in_channels": 6, **options})
    features, indices = _voxels(6)
    scan = {"grid_coord": indices[:, 1:], "coord": indices[:, 1:] * 0.02, "offset": indices[:, 0].bincount().cumsum(0)}
    return Case(model, features, lambda x: read(model({"feat": x, **scan})))


def _octformer() -> Case:
    ocnn = importlib.import_module("ocnn")
    # ocnn's own depthwise layer stands for OctFormer's compiled one, so that the peer runs on a CPU.
    model = importlib.import_module("models").OctFormerSeg(4, 20, use_dwconv=False)
    normals = nn.functional.normalize(torch.randn(6000, 3))
    octree = ocnn.octree.Octree(8, 2)
    octree.build_octree(ocnn.octree.Points(normals * 0.3, normals))
    octree.construct_all_neigh()
    queries = torch.cat([normals * 0.3, torch.zeros(len(normals), 1)], 1)
    return Case(model, octree.get_input_feature("ND", True), lambda x: model(x, octree, 8, queries.clone()))


def _trellis() -> Case:
    """Its three kinds of blocks with sparse convolutions, in a row. The transformers between them need a GPU."""
    sparse = importlib.import_module("trellis.modules.sparse")
    residual = importlib.import_module("trellis.models.structured_latent_flow").SparseResBlock3d
    subdivide = importlib.import_module("trellis.models.structured_latent_vae.decoder_mesh").SparseSubdivideBlock3d
    model = nn.ModuleList(
        [residual(8, 4, 64, downsample=True), residual(64, 4, 64, upsample=True), subdivide(64, 96, 32)]
    )
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm):
            module.float()  # They cast their inputs to it.
        elif hasattr(module, "indice_key"):
            module.reset_parameters()  # type: ignore[operator]  # Half of them start as zeros.
    (features, indices), step = _voxels(8), torch.randn(2, 4)

    def call(x: Tensor) -> Any:
        return model[2](model[1](model[0](sparse.SparseTensor(x, indices), step), step)).feats

    return Case(model, features, call)


_BASIC_BLOCKS = {
    "block_type": "basicblock",
    "encoder_channels": ((16, 16, 32), (32, 32, 64), (64, 64, 128), (128, 128)),
    "encoder_paddings": ((0, 0, 1), (0, 0, 1), (0, 0, [0, 1, 1]), (0, 0)),
}

# By the folder of each framework's source; mmdetection3d is a package.
CASES: dict[str, dict[str, Callable[[], Case]]] = {
    "OpenPCDet": {
        "SECOND": partial(_open_pc_det, "VoxelBackBone8x", 4, _encoded),
        "CenterPoint": partial(_open_pc_det, "VoxelResBackBone8x", 5, _encoded),
        "VoxelNeXt": partial(_open_pc_det, "VoxelResBackBone8xVoxelNeXt", 5, _encoded),
        "PV-RCNN": partial(_open_pc_det, "VoxelBackBone8x", 4, _every_scale),
    },
    "": {
        "SparseEncoder": partial(_mmdet3d, "SparseEncoder", lambda y: y),
        "SparseEncoder, residual": partial(_mmdet3d, "SparseEncoder", lambda y: y, **_BASIC_BLOCKS),
        "SparseUNet": partial(_mmdet3d, "SparseUNet", lambda y: y["seg_features"]),
    },
    "Pointcept": {
        "SpUNet": partial(_pointcept, "SpUNet-v1m1", lambda y: y, num_classes=20),
        "PTv3": partial(_pointcept, "PT-v3m1", lambda y: y.feat, enable_flash=False),
    },
    "octformer": {"OctFormer": _octformer},
    "TRELLIS": {"TRELLIS's blocks": _trellis},
}
