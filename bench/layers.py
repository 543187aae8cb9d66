"""Single sparse layers against spconv's, on a GPU. It needs the scans in TENON_DATA."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import spconv.constants
import spconv.pytorch as peer
import tenon.spconv as own
import torch
from encoders import LIDAR_X8, ROOM_X4, Scene, by_coordinate
from measure import Run
from sparse import floor, fresh
from tables import Row, Table
from torch import Tensor, nn

WIDTHS = 64, 128, 256


class Layer(NamedTuple):
    channels: int
    outputs: int
    kernel: int = 3
    kind: str = "SubMConv3d"
    scene: Scene = ROOM_X4

    def modules(self, package: Any) -> tuple[Any, Any]:
        """One that runs beforehand, to make a submanifold map or an inverse layer's sites, and the timed one."""
        settings = {"bias": False, "indice_key": "k"}
        if self.kind == "SubMConv3d":
            layer = package.SubMConv3d(self.channels, self.outputs, self.kernel, **settings)
            return layer, layer
        window = self.kernel, 2, (self.kernel - 1) // 2
        if self.kind == "SparseConv3d":
            return nn.Identity(), package.SparseConv3d(self.channels, self.outputs, *window, **settings)
        down = package.SparseConv3d(self.channels, self.channels, *window, **settings)
        return down, package.SparseInverseConv3d(self.channels, self.outputs, self.kernel, **settings)


OTHERS = {
    **{f"{width} channels": Layer(width, width) for width in (32, 48, 96, 192)},
    "128 channels on LiDAR scans": Layer(128, 128, scene=LIDAR_X8),
    "Kernel 5, 64 channels": Layer(64, 64, 5),
    "Stride 2, 64 to 128": Layer(64, 128, 3, "SparseConv3d"),
    "Kernel 2, stride 2, 64 to 128": Layer(64, 128, 2, "SparseConv3d"),
    "Inverse, 128 to 64": Layer(128, 64, 3, "SparseInverseConv3d"),
    "Inverse, kernel 2, 128 to 96": Layer(128, 96, 2, "SparseInverseConv3d"),
}


def prepared(package: Any, case: Layer, dtype: torch.dtype, run: Run) -> tuple[Any, Any]:
    """The layer and its input, with the same values in every package and type."""
    torch.manual_seed(0)
    indices, (before, layer) = case.scene.voxels().to(run.device), case.modules(package)
    for weight in nn.ModuleList([before, layer]).to(run.device).parameters():
        weight.data = (torch.randn_like(weight) / 8).to(run.dtype).to(dtype)

    def features(rows: int) -> Tensor:
        return torch.randn(rows, case.channels, device=run.device).to(run.dtype).to(dtype)

    x = before(fresh(package, case.scene, features(len(indices)), indices))
    return layer, x.replace_feature(features(len(x.features)))


def forward(run: Run, table: Table, name: str, case: Layer) -> Row:
    (ours, x), (theirs, y) = (prepared(package, case, run.dtype, run) for package in (own, peer))
    exact, exact_x = prepared(own, case, torch.float64, run)
    run.check(name, by_coordinate(ours(x))[1], by_coordinate(exact(exact_x))[1])
    ours.eval(), theirs.eval()
    own_time, peer_time = run.times(lambda: ours(x), lambda: theirs(y))
    least = floor(run, ours, case.scene, x.indices) if table.mean else None
    return Row(table, name, own_time, {"spconv": peer_time}, least)


@torch.enable_grad()  # type: ignore[no-untyped-call, unused-ignore]
def with_backward(run: Run, table: Table, width: int) -> Row:
    def call(package: Any, dtype: torch.dtype) -> Callable[[], tuple[Tensor, ...]]:
        layer, x = prepared(package, Layer(width, width), dtype, run)
        inputs, incoming = (x.features.requires_grad_(), layer.weight), x.features.detach().flip(0)
        return lambda: torch.autograd.grad(layer(x).features, inputs, incoming)

    own_call = call(own, run.dtype)
    for got, expected in zip(own_call(), call(own, torch.float64)(), strict=True):
        run.check(f"{width} channels", got, expected)
    ours, theirs = run.times(own_call, call(peer, run.dtype))
    least = 3 * floor(run, own.SubMConv3d(width, width, 3), ROOM_X4, ROOM_X4.voxels().to(run.device))
    return Row(table, f"{width} channels", ours, {"spconv": theirs}, least)


def rows(run: Run) -> Iterator[Row]:
    spconv.constants.SPCONV_ALLOW_TF32 = run.precision == "tf32"
    table = Table("A submanifold layer, kernel time", mean=True)
    yield from (forward(run, table, f"{width} channels", Layer(width, width)) for width in WIDTHS)
    table = Table("A submanifold layer with backward, kernel time", mean=True)
    yield from (with_backward(run, table, width) for width in WIDTHS)
    if run.precision == "fp16":
        yield from (forward(run, Table("Other layers, kernel time"), name, case) for name, case in OTHERS.items())
