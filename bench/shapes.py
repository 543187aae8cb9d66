"""Shapes and scans that nothing was tuned on. A cliff shows as a row that is far from both its floor and its peer."""

from collections.abc import Iterator

import deform
import spconv.pytorch as peer
import tenon.spconv as own
import torch
from deform import Case
from encoders import LIDAR
from measure import Run
from sparse import checked_calls, floor
from tables import Row, Table

DEFORMABLE = [
    Case("61 to 67 channels, 97 by 131", 1, 61, 67, 97, 131),
    Case("3 to 32 channels", 1, 3, 32, 240, 320),
    Case("64 to 3 channels", 1, 64, 3, 120, 160),
    Case("384 channels", 1, 384, 384, 28, 28),
    Case("Stride 2", 1, 64, 128, 120, 160, stride=2),
    Case("1 by 1", 1, 128, 128, 120, 160, kernel=1),
    Case("5 by 5", 1, 64, 64, 60, 80, kernel=5),
    Case("Offset groups of 2 channels", 1, 32, 32, 120, 160, 16),
    Case("Groups of 4 channels", 1, 128, 128, 56, 56, groups=32),
    Case("Depthwise", 2, 128, 128, 56, 56, 8, groups=128),
    Case("512 images of 7 by 7", 512, 64, 64, 7, 7),
]

# The middle of the scan, because spconv's keys wrap on the CPU when a batch's grid has over 2^31 cells.
NEAR = LIDAR._replace(origin=(-19.2, -19.2, -5), shape=(41, 512, 512))

# Voxels, input and output channels, kernel and stride.
SPARSE = {
    "500 voxels": (500, 64, 64, 3, 1),
    "2 million voxels": (2_000_000, 16, 16, 3, 1),
    "3 to 16 channels": (50_000, 3, 16, 3, 1),
    "61 to 67 channels": (50_000, 61, 67, 3, 1),
    "384 channels": (16_000, 384, 384, 3, 1),
    "Stride 2": (50_000, 32, 64, 3, 2),
    "Kernel 2, stride 2": (50_000, 32, 64, 2, 2),
    "Kernel 1": (50_000, 64, 64, 1, 1),
    "Kernel 5": (50_000, 32, 32, 5, 1),
}


def sparse_layer(run: Run, case: str) -> Row:
    voxels, channels, outputs, kernel, stride = SPARSE[case]
    scene = NEAR._replace(copies=-(-voxels // 11_000))
    indices = scene.voxels()[:voxels].to(run.device)
    features = torch.randn(voxels, channels, device=run.device).to(run.dtype)
    kind = "SubMConv3d" if stride == 1 else "SparseConv3d"
    ours, theirs = (
        getattr(package, kind)(channels, outputs, kernel, stride, (kernel - 1) // 2, bias=False).to(features).eval()
        for package in (own, peer)
    )
    ours.load_state_dict(theirs.state_dict())

    # The peer rounds too.
    own_time, peer_time = run.times(*checked_calls(run, case, (ours, theirs), (scene, features, indices), 3))
    table = Table(f"Other sparse layers with their maps, {run.clock}")
    return Row(table, case, own_time, {"spconv": peer_time}, floor(run, ours, scene, indices))


def rows(run: Run) -> Iterator[Row]:
    torch.set_num_threads(1)
    table = Table(f"Other deformable layers, {run.clock}")
    yield from (deform.compare(run, table, case, run.times) for case in DEFORMABLE)
    yield from (sparse_layer(run, case) for case in SPARSE)
