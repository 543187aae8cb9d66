"""The index, windowed matching and small batches. It needs the scans in TENON_DATA, and on the CPU nanoflann."""

import ctypes
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import tenon
import torch
from distance import both_ways
from measure import Run, wall_times
from scipy.spatial import cKDTree
from tables import Row, Table
from torch import Tensor

HERE = Path(__file__).parent


def nanoflann() -> Callable[[Tensor, Tensor, int], Tensor]:
    with tempfile.NamedTemporaryFile() as file:
        options = ["-O3", "-march=native", "-shared", "-fPIC", f"-I{HERE.parent}/.deps/nanoflann/include"]
        subprocess.run(["c++", *options, HERE / "nanoflann_bench.cpp", "-o", file.name], check=True)
        library = ctypes.CDLL(file.name)

    def search(points: Tensor, queries: Tensor, k: int) -> Tensor:
        squares = torch.empty(len(queries), k)
        words = points.data_ptr(), queries.data_ptr(), len(points), k, squares.data_ptr()
        library.search(*map(ctypes.c_size_t, words))
        return squares

    return search


def turned(points: Tensor, angle: float) -> Tensor:
    cosine, sine = math.cos(angle), math.sin(angle)
    return points @ torch.tensor([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])


def lidar(count: int) -> Tensor:
    """Turned copies of a scan, less its points without a return."""
    file = Path(os.environ.get("TENON_DATA", "../shared/data"), "clouds/smallgicp_source.bin")
    scan = torch.from_numpy(numpy.fromfile(file, "f4")).view(-1, 4)[:, :3]
    scan = scan[scan.any(1)]
    return torch.cat([turned(scan, 0.7 * copy) for copy in range(count // len(scan) + 1)])[:count]


def with_index(points: Tensor, queries: Tensor, k: int) -> Tensor:
    return tenon.Index(points).knn(queries, k).distances


def with_scipy(points: Tensor, queries: Tensor, k: int) -> Any:
    return cKDTree(points.numpy()).query(queries.numpy(), k)


def searches(run: Run) -> Iterator[Row]:
    """On a GPU, the one peer is SciPy on the host."""
    peers = {"SciPy": with_scipy} if run.on_gpu else {"nanoflann": nanoflann(), "SciPy": with_scipy}
    table = Table(f"Neighbours{'' if run.on_gpu else ' on one thread'}, build included, wall time")
    for name, count, k in [
        ("lidar", 120_000, 1),
        ("lidar", 120_000, 16),
        ("uniform", 120_000, 1),
        ("lidar", 1_200_000, 1),
    ]:
        points = lidar(count) if name == "lidar" else torch.rand(count, 3) * 50
        queries = turned(points, 0.01) + torch.tensor([0.1, 0.05, 0])
        own = partial(with_index, points.to(run.device), queries.to(run.device), k)
        run.check(name, own().cpu(), torch.from_numpy(with_scipy(points, queries, k)[0]).view(-1, k))
        times = wall_times(own, *(partial(search, points, queries, k) for search in peers.values()))
        yield Row(table, f"{name}, {count:,} points, k = {k}", times[0], dict(zip(peers, times[1:], strict=True)))


def window() -> Row:
    a, b = torch.randint(256, (2, 2000, 32), dtype=torch.uint8)
    positions = torch.rand(2000, 2) * torch.tensor([640, 480])
    own = partial(tenon.match, a, b, window=(positions + torch.randn(2000, 2), positions, 7.0))
    times = wall_times(own, partial(tenon.match, a, b))
    table = Table("ORB in a window on one thread, wall time")
    return Row(table, "2,000 by 2,000 at 640 by 480, radius 7", times[0], {"Tenon without a window": times[1]})


def small_batches(run: Run) -> Iterator[Row]:
    for count, rows, columns, width in [(100_000, 1, 16, 64), (200_000, 4, 4, 3)]:
        a, b, incoming = (
            torch.randn(count, rows, width, device=run.device),
            torch.randn(count, columns, width, device=run.device),
            torch.randn(count, rows, columns, device=run.device),
        )
        name, table = f"{count:,} of {rows} by {columns}, width {width}", Table("Small batches of cdist, wall time")
        run.check(name, tenon.cdist(a, b), torch.cdist(a, b).double())
        times = wall_times(*(partial(package.cdist, a, b) for package in (tenon, torch)))
        yield Row(table, name, times[0], {"torch": times[1]})
        with torch.enable_grad():
            times = wall_times(*(partial(both_ways, package.cdist, a, b, 2, incoming) for package in (tenon, torch)))
        yield Row(table, f"{name}, with backward", times[0], {"torch": times[1]})


def rows(run: Run) -> Iterator[Row]:
    yield from small_batches(run)
    torch.set_num_threads(1)
    yield from searches(run)
    if not run.on_gpu:
        yield window()
