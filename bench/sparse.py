"""Sparse layers and encoders against spconv. It needs the scans in TENON_DATA, and encoder_bench on the PATH."""

import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import spconv.constants
import spconv.pytorch as peer
import tenon.spconv as own
import torch
from encoders import LIDAR, LIDAR_X8, ROOM_X4, Scene, by_coordinate, encoder
from measure import (
    PRECISIONS,
    TOLERANCES,
    Table,
    Work,
    check,
    command_line,
    figures,
    kernel_time,
    kernel_times,
    mean_ratio,
    precision,
    wall_time,
)
from safetensors.torch import save_file

ENCODERS = {"second": LIDAR, "centerpoint": LIDAR_X8}

# spconv-triton 1.0.0 tunes for minutes, so its fp16 time is taken as this share of the same run's spconv.
TRITON_SHARE = {32: 40 / 47, 64: 76 / 74, 128: 178 / 195, 256: 468 / 698}


def fresh(package: Any, scene: Scene, features: torch.Tensor, indices: torch.Tensor) -> Any:
    return package.SparseConvTensor(features, indices, list(scene.shape), scene.copies)


def layers(name: str) -> None:
    table = Table(
        f"One submanifold layer on room-x4, kernel time in µs, {name}",
        ["Channels", "Tenon", "spconv", "Faster peer", "Ratio"],
    )
    indices, ours, theirs = ROOM_X4.voxels().cuda(), [], []
    for channels in TRITON_SHARE:
        features, times = torch.randn(len(indices), channels, device="cuda").to(PRECISIONS[name]), []
        for package in (peer, own):
            layer = package.SubMConv3d(channels, channels, 3, bias=False, indice_key="k").to(features).eval()
            mapped = layer(fresh(package, ROOM_X4, features, indices)).replace_feature(features)
            times.append(kernel_time(partial(layer, mapped)))
        got = layer(mapped).features
        check(
            f"{channels} channels",
            got,
            layer.double()(mapped.replace_feature(features.double())).features,
            TOLERANCES[name],
        )
        ours.append(times[1])
        theirs.append(times[0] * (min(TRITON_SHARE[channels], 1) if name == "fp16" else 1))
        table.row(
            str(channels), *(figures([value]) for value in (ours[-1], times[0], theirs[-1], theirs[-1] / ours[-1]))
        )
    table.row("Geometric mean", "", "", "", figures([mean_ratio(theirs, ours)]))


def encoder_calls(network: str, device: str, name: str) -> tuple[Work, Work, dict[str, torch.Tensor]]:
    """Tenon's call, spconv's, and what encoder_bench needs, once the two have been found to agree."""
    scene, theirs, ours = (
        ENCODERS[network],
        encoder(peer, network, residuals=False),
        encoder(own, network, residuals=False),
    )
    ours.load_state_dict(theirs.state_dict())
    indices = scene.voxels().to(device)
    features = torch.randn(len(indices), 4, device=device).to(PRECISIONS[name])
    ours, theirs = ours.to(features), theirs.to(features)

    def own_call() -> Any:
        return ours(fresh(own, scene, features, indices))

    def peer_call() -> Any:
        return theirs(fresh(peer, scene, features, indices))

    # Rounding builds up over the layers, in both.
    check(network, by_coordinate(own_call())[1], by_coordinate(peer_call())[1].double(), 30 * TOLERANCES[name])
    return (
        own_call,
        peer_call,
        {**ours.state_dict(), "features": features, "coordinates": indices, "expected": own_call().features},
    )


def peak_mib(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def encoders(name: str, kernels: bool) -> None:
    columns = [
        "Encoder",
        "C++ graph / eager / exact",
        "spconv kernels",
        "Ratio",
        "Python wall, Tenon / spconv",
        "Ratio",
        "Peak MiB, Tenon / spconv",
    ]
    table = Table(f"Encoders in µs, {name}", columns)
    calls = {network: encoder_calls(network, "cuda", name) for network in ENCODERS}
    all_walls = [[wall_time(own_call), wall_time(peer_call)] for own_call, peer_call, _ in calls.values()]
    for (network, (own_call, peer_call, tensors)), walls in zip(calls.items(), all_walls, strict=True):
        with tempfile.NamedTemporaryFile() as file:
            save_file(tensors, file.name)
            *from_cpp, error = map(float, subprocess.check_output(["encoder_bench", file.name, network, name]).split())
        if not error <= 30 * TOLERANCES[name]:
            raise SystemExit(f"{network} from C++: the relative error is {error:.2e}")
        peer_kernels = kernel_time(peer_call, 3)
        cells = (
            from_cpp,
            [peer_kernels],
            [peer_kernels / from_cpp[0]],
            walls,
            [walls[1] / walls[0]],
            map(peak_mib, (own_call, peer_call)),
        )
        table.row(network, *map(figures, cells))
        if kernels:
            print("   ", "; ".join(f"{key[:28]} {value:.0f}" for key, value in kernel_times(own_call, 3).items()))


def scaling(device: str) -> None:
    table = Table(
        "CenterPoint on more voxels and a larger grid, from Python, fp32",
        ["Voxels", "Grid", "Wall µs", "Peak MiB"],
    )
    model = encoder(own, "centerpoint", residuals=False).to(device)
    for scene in (LIDAR_X8, LIDAR_X8._replace(shape=(41, 14400, 14400)), LIDAR._replace(copies=80)):
        indices = scene.voxels().to(device)
        features = torch.randn(len(indices), 4, device=device)

        def work(inputs: tuple[Scene, torch.Tensor, torch.Tensor] = (scene, features, indices)) -> Any:
            return model(fresh(own, *inputs))

        table.row(
            f"{len(indices):,}",
            str(scene.shape),
            *(figures([value]) for value in (wall_time(work), peak_mib(work))),
        )


def on_cpu() -> None:
    columns = ["Encoder", "Tenon, 1 thread", "spconv, 1 thread", "Ratio", "Tenon, 2 threads", "Gain"]
    table = Table("Encoders on the CPU from Python, wall time in ms, fp32", columns)
    for network in ENCODERS:
        torch.set_num_threads(1)
        own_call, peer_call, _ = encoder_calls(network, "cpu", "fp32")
        one, theirs = wall_time(own_call) / 1000, wall_time(peer_call) / 1000
        torch.set_num_threads(2)
        two = wall_time(own_call) / 1000
        table.row(network, *(figures([value]) for value in (one, theirs, theirs / one, two, one / two)))


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--precision", choices=PRECISIONS, help="only this one")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.device == "cpu":
        on_cpu()
    elif arguments.precision is None:
        # spconv keeps its tuning when its TF32 flag changes, so each precision gets a process of its own.
        for each in PRECISIONS:
            subprocess.run([sys.executable, *sys.argv, "--precision", each], check=True)
        scaling("cuda")
    else:
        spconv.constants.SPCONV_ALLOW_TF32 = arguments.precision == "tf32"
        with precision(arguments.precision):
            encoders(arguments.precision, arguments.kernels)
            layers(arguments.precision)
