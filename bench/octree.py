"""Octree construction and layers against ocnn. It needs the scans in TENON_DATA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ocnn
import tenon.ocnn as own
import tenon.spconv
import torch
from encoders import ROOM_X4
from measure import Run, Work, wall_times
from tables import Row, Table

DEPTH = 10
WIDTHS = 32, 96, 256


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


def as_voxels(run: Run, octree: own.Octree, channels: int) -> Work:
    """Tenon's submanifold layer on the same cells."""
    cells = octree.rows(DEPTH, True).coordinates
    features = torch.randn(len(cells), channels, device=run.device).to(run.dtype)
    layer = tenon.spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="k").to(features)
    mapped = layer(tenon.spconv.SparseConvTensor(features, cells, [1 << DEPTH] * 3, octree.batch_size))
    return partial(layer, mapped.replace_feature(features))


def layer(run: Run, name: str, channels: int, octrees: list[Any]) -> tuple[float, float, float]:
    """Tenon's time, ocnn's in float32 and the floor, once the two have been found to agree."""
    widths, options = ([channels], {}) if name == "OctreeDWConv" else ([channels] * 2, {"method": "block_gemm"})
    ours, theirs = (
        getattr(package, name)(*widths, nempty=True, **options).to(run.device) for package in (own, ocnn.nn)
    )
    theirs.load_state_dict(ours.to(run.dtype).state_dict())
    data = torch.randn(int(octrees[1].nnum_nempty[DEPTH]), channels, device=run.device).to(run.dtype)
    calls = partial(ours, data, octrees[0], DEPTH), partial(theirs, data.float(), octrees[1], DEPTH)
    run.check(f"{name} {channels}", calls[0](), calls[1]().double())
    pairs = int((octrees[1].get_neigh(DEPTH, nempty=True) >= 0).sum())
    own_time, peer_time = run.times(*calls)
    return own_time, peer_time, run.floor(2 * pairs * ours.weights[0].numel(), 2 * data.nbytes + ours.weights.nbytes)


def rows(run: Run) -> Iterator[Row]:
    scans = ROOM_X4.points().to(run.device) / 20.48
    samples = torch.arange(len(scans), device=run.device).repeat_interleave(scans.shape[1])[:, None]
    points = ocnn.octree.Points(scans.flatten(0, 1), batch_id=samples, batch_size=len(scans))
    builds = [partial(built, octree_class, points) for octree_class in (own.Octree, ocnn.octree.Octree)]
    octrees = [build() for build in builds]
    if not torch.equal(octrees[0].get_neigh(DEPTH), octrees[1].get_neigh(DEPTH)):
        raise RuntimeError("the neighbours differ")
    if run.precision == "fp16":
        for channels in WIDTHS:
            ours, _, floor = layer(run, "OctreeConv", channels, octrees)
            voxels = {"As voxels": run.times(as_voxels(run, octrees[0], channels))[0]}
            table = Table("Octree convolution in half precision, kernel time")
            yield Row(table, f"{channels} channels", ours, {}, floor, voxels)
        return
    ours, at_once, one_by_one = wall_times(*builds, partial(merged, scans))
    peers = {"ocnn, merging a tree for each scan": one_by_one, "ocnn, all at once": at_once}
    yield Row(Table("Octree construction, wall time"), "With all neighbour tables", ours, peers)
    for channels in WIDTHS:
        ours, theirs, floor = layer(run, "OctreeConv", channels, octrees)
        table = Table(f"Octree convolution, {run.clock}", mean=True)
        yield Row(table, f"{channels} channels", ours, {"ocnn": theirs}, floor)
    ours, theirs, floor = layer(run, "OctreeDWConv", 96, octrees)
    yield Row(Table(f"Depthwise octree convolution, {run.clock}"), "96 channels", ours, {"ocnn": theirs}, floor)
