"""Octree construction and layers against ocnn. It needs the scans in TENON_DATA."""

from functools import partial
from typing import Any

import ocnn
import tenon.ocnn as own
import tenon.spconv
import torch
from encoders import ROOM_X4
from measure import (
    TOLERANCES,
    Table,
    Work,
    check,
    command_line,
    figures,
    kernel_time,
    kernel_times,
    mean_ratio,
    print_kernels,
    wall_time,
)

DEPTH = 10

# ocnn's Triton kernel tunes for minutes, so its fp16 time is taken as this share of the same run's ocnn in fp32.
TRITON_SHARE = {32: 94 / 1091, 96: 277 / 3292, 256: 1275 / 13250}


def built(octree_class: Any, points: Any) -> Any:
    octree = octree_class(DEPTH, 2, points.batch_size, points.device)
    octree.build_octree(points)
    octree.construct_all_neigh()
    return octree


def merged(scans: torch.Tensor) -> Any:
    """As ocnn's data loaders do it."""
    octrees = [ocnn.octree.Octree(DEPTH, 2, device=scans.device) for _ in scans]
    for octree, scan in zip(octrees, scans, strict=True):
        octree.build_octree(ocnn.octree.Points(scan))
    batch = ocnn.octree.merge_octrees(octrees)
    batch.construct_all_neigh()
    return batch


def layer_calls(name: str, channels: int, octrees: list[Any], dtype: torch.dtype) -> tuple[Work, Work]:
    """Tenon's call in ``dtype`` and ocnn's in float32, once the two have been found to agree."""
    widths, options = ([channels], {}) if name == "OctreeDWConv" else ([channels] * 2, {"method": "block_gemm"})
    ours, theirs = (
        getattr(package, name)(*widths, nempty=True, **options).to(octrees[1].device) for package in (own, ocnn.nn)
    )
    theirs.load_state_dict(ours.to(dtype).state_dict())
    data = torch.randn(int(octrees[1].nnum_nempty[DEPTH]), channels, device=octrees[1].device).to(dtype)
    calls = partial(ours, data, octrees[0], DEPTH), partial(theirs, data.float(), octrees[1], DEPTH)
    check(f"{name} {channels}", calls[0](), calls[1]().double(), TOLERANCES["fp16" if dtype == torch.half else "fp32"])
    return calls


def as_voxels(octree: own.Octree, channels: int) -> Work:
    """Tenon's submanifold layer on the same cells, in fp16."""
    layer, cells = (
        tenon.spconv.SubMConv3d(channels, channels, 3, bias=False).cuda().half(),
        octree.rows(DEPTH, True).coordinates,
    )
    features = torch.randn(len(cells), channels, device="cuda").half()
    return partial(layer, tenon.spconv.SparseConvTensor(features, cells, [1 << DEPTH] * 3, octree.batch_size))


def compare(device: str, kernels: bool) -> None:
    scans = ROOM_X4.points().to(device) / 20.48
    samples = torch.arange(len(scans), device=device).repeat_interleave(scans.shape[1])[:, None]
    points = ocnn.octree.Points(scans.flatten(0, 1), batch_id=samples, batch_size=len(scans))
    builds = [partial(built, octree_class, points) for octree_class in (own.Octree, ocnn.octree.Octree)]
    octrees, time = [build() for build in builds], partial(kernel_time, repeats=3) if device == "cuda" else wall_time
    if not torch.equal(octrees[0].get_neigh(DEPTH), octrees[1].get_neigh(DEPTH)):
        raise SystemExit("the neighbours differ")
    table = Table(
        f"Octrees on room-x4, {'kernel' if device == 'cuda' else 'wall'} time in µs", ["Work", "Tenon", "ocnn", "Ratio"]
    )

    def row(label: str, ours: float, theirs: float) -> tuple[float, float]:
        table.row(label, *(figures([value]) for value in (ours, theirs, theirs / ours)))
        return ours, theirs

    own_build = wall_time(builds[0])
    row(
        "Build with all neighbour tables, wall time; ocnn merges a tree for each scan",
        own_build,
        wall_time(partial(merged, scans)),
    )
    row("The same; ocnn builds the batch at once", own_build, wall_time(builds[1]))
    single = [
        row(
            f"'333', {channels} channels, fp32", *map(time, layer_calls("OctreeConv", channels, octrees, torch.float32))
        )
        for channels in TRITON_SHARE
    ]
    table.row("Geometric mean, fp32", "", "", figures([mean_ratio(*list(zip(*single, strict=True))[::-1])]))
    row("Depthwise '333', 96 channels, fp32", *map(time, layer_calls("OctreeDWConv", 96, octrees, torch.float32)))
    if device != "cuda":
        return
    half = [
        row(
            f"'333', {channels} channels, fp16, against Triton",
            time(layer_calls("OctreeConv", channels, octrees, torch.half)[0]),
            theirs * share,
        )
        for (channels, share), (_, theirs) in zip(TRITON_SHARE.items(), single, strict=True)
    ]
    table.row("Geometric mean, fp16", "", "", figures([mean_ratio(*list(zip(*half, strict=True))[::-1])]))
    for channels in TRITON_SHARE:
        table.row(
            f"Tenon's submanifold layer, {channels} channels, fp16",
            figures([time(as_voxels(octrees[0], channels))]),
            "",
            "",
        )
    print_kernels(kernel_times(builds[0], 3), kernels)


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    torch.set_grad_enabled(False)
    compare("cuda" if arguments.device == "gpu" else "cpu", arguments.kernels)
