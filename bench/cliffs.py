"""Awkward but ordinary inputs beside easy ones of the same size, on a GPU. It needs the scans in TENON_DATA."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import tenon
import tenon.ocnn
import tenon.spconv
import torch
from encoders import LIDAR, ROOM_X4
from measure import Run, Work
from tables import Row, Table
from torch import Tensor


def sparse_layer(features: Tensor) -> Work:
    layer = tenon.spconv.SubMConv3d(64, 64, 3, bias=False, indice_key="k").to(features)
    mapped = layer(tenon.spconv.SparseConvTensor(features, ROOM_X4.voxels().cuda(), ROOM_X4.shape, ROOM_X4.copies))
    return partial(layer, mapped.replace_feature(features))


def voxels(points: Tensor) -> Work:
    return partial(tenon.voxelize, points, [0.002] * 3, [-1] * 3 + [1] * 3)


def voxel_gradient(points: Tensor) -> Work:
    with torch.enable_grad():
        points = points.clone().requires_grad_()
        features = tenon.voxelize(points, [0.002] * 3, [-1] * 3 + [1] * 3).features
    return partial(torch.autograd.grad, features, points, torch.ones_like(features), retain_graph=True)


def octree_of(points: Tensor) -> tenon.ocnn.Octree:
    octree = tenon.ocnn.Octree(10, device=points.device)
    octree.build_octree(tenon.ocnn.Points(points))
    return octree


def octree(points: Tensor) -> Work:
    return partial(octree_of, points)


def interpolation_gradient(points: Tensor, depth: int) -> Work:
    tree = octree_of(points)
    data = torch.randn(int(tree.nnum[depth]), 32, device=points.device, requires_grad=True)
    with torch.enable_grad():
        output = tenon.ocnn.OctreeInterp()(data, tree, depth, torch.nn.functional.pad(points, (0, 1)))
    return partial(torch.autograd.grad, output, data, torch.ones_like(output), retain_graph=True)


def sampling_gradient(channels: int, size: int, at_origin: int, deterministic: bool) -> Work:
    image = torch.randn(channels, 240, 320, device="cuda", requires_grad=True)
    with torch.enable_grad():
        points = torch.rand(50_000, 2, device="cuda") * torch.tensor([320, 240], device="cuda")
        points[:at_origin] = 0
        patches = tenon.sample_patches(image, points, size)
    incoming = torch.ones_like(patches)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def work() -> None:
        torch.use_deterministic_algorithms(deterministic)
        torch.autograd.grad(patches, image, incoming, retain_graph=True)
        torch.use_deterministic_algorithms(False)

    return work


def rows(run: Run) -> Iterator[Row]:
    def compare(case: str, work: Callable[..., Work], awkward: object, easy: object) -> Row:
        awkward_time, easy_time = run.times(work(awkward), work(easy))
        return Row(Table("Awkward inputs, kernel time"), case, awkward_time, {}, None, {"An easy input": easy_time})

    flat = torch.randn(len(ROOM_X4.voxels()) * 64 + 1, device=run.device)
    yield compare("Misaligned features", sparse_layer, flat[1:].view(-1, 64), flat[:-1].view(-1, 64))
    spread = torch.rand(1_000_000, 3, device=run.device) * 2 - 1
    padded = torch.cat([spread[:500_000], torch.zeros_like(spread[:500_000])])
    for name, work in (("Voxels", voxels), ("The voxels' gradient", voxel_gradient), ("An octree", octree)):
        yield compare(f"{name} of a million points, half at the origin", work, padded, spread)
    scan = LIDAR.points()[0].to(run.device) / 54
    yield compare("Voxels of a scan with its missing returns", voxels, scan, scan[scan.any(1)])
    yield compare("Interpolation's gradient at depth 2, or 6", partial(interpolation_gradient, spread[:500_000]), 2, 6)
    for (name, size), channels in product((("points", 1), ("patches of 3 by 3", 3)), (3, 128)):
        case = f"The deterministic gradient of 50,000 {name} in {channels} channels, or the default"
        yield compare(case, partial(sampling_gradient, channels, size, 0), True, False)
    case = "The deterministic gradient of 50,000 points in 128 channels, half at the origin, or the default"
    yield compare(case, partial(sampling_gradient, 128, 1, 25_000), True, False)
