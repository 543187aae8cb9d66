"""Forward plus backward: deformable layers against torchvision, sparse layers and encoders against spconv."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import spconv.constants
import spconv.pytorch as peer
import tenon
import tenon.spconv as own
import torch
import torchvision
from deform import LARGE, SMALL, Case, compare_wall
from encoders import ROOM_X4, encoder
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
    print_kernels,
    wall_time,
)
from sparse import ENCODERS, fresh
from torch import Tensor

Gradients = Callable[[], Sequence[Tensor]]

# spconv-triton 1.0.0's fp16 time, as a share of the same run's spconv.
TRITON_SHARE = {32: 227 / 656, 64: 320 / 1229, 128: 733 / 1345, 256: 2271 / 2785}


def both_ways(forward: Callable[[], Tensor], inputs: Sequence[Tensor], incoming: Tensor) -> Gradients:
    return lambda: torch.autograd.grad(forward(), inputs, incoming)


def deform_calls(case: Case, device: str, name: str) -> tuple[Gradients, Gradients]:
    """Tenon's call and torchvision's, once Tenon's gradients have been checked."""

    def call(package: Any, tensors: dict[str, Tensor]) -> Gradients:
        inputs = [tensor.requires_grad_() for tensor in tensors.values()]
        return both_ways(partial(package.deform_conv2d, **tensors, padding=(1, 1)), inputs, incoming.to(inputs[0]))

    tensors = case.tensors(device, PRECISIONS[name])
    incoming = torch.randn(case.batch, case.outputs, case.height, case.width, device=device).to(PRECISIONS[name])
    exact = call(torchvision.ops, {key: value.double() for key, value in tensors.items()})()
    for key, got, expected in zip(tensors, call(tenon, tensors)(), exact, strict=True):
        check(f"{case.name} {name} {key}", got, expected, TOLERANCES[name])
    return call(tenon, tensors), call(torchvision.ops, tensors)


def deform_layers(name: str, kernels: bool) -> None:
    table = Table(
        f"Deformable layers with backward, kernel time in µs, {name}",
        ["Case", "Tenon", "Deterministic", "torchvision", "Ratio"],
    )
    ours, theirs = [], []
    for case in LARGE:
        own_call, peer_call = deform_calls(case, "cuda", name)
        parts = kernel_times(own_call, 3)
        ours.append(sum(parts.values()))
        theirs.append(kernel_time(peer_call, 2))
        torch.use_deterministic_algorithms(True)
        # Otherwise the mode also fills every new tensor, which is no part of Tenon's work.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        repeatable = kernel_time(own_call, 2)
        torch.use_deterministic_algorithms(False)
        table.row(case.name, *(figures([value]) for value in (ours[-1], repeatable, theirs[-1], theirs[-1] / ours[-1])))
        print_kernels(parts, kernels)
    table.row("Geometric mean", "", "", "", figures([mean_ratio(theirs, ours)]))


def sparse_layers(name: str, kernels: bool) -> None:
    table = Table(
        f"One submanifold layer on room-x4 with backward, kernel time in µs, {name}",
        ["Channels", "Tenon", "spconv", "Faster peer", "Ratio"],
    )
    indices, ours, theirs = ROOM_X4.voxels().cuda(), [], []

    def call(package: Any, features: Tensor, weight: Tensor, incoming: Tensor) -> Gradients:
        layer = package.SubMConv3d(len(weight), len(weight), 3, bias=False, indice_key="k").to(features)
        layer.load_state_dict({"weight": weight})
        mapped = layer(fresh(package, ROOM_X4, features, indices)).replace_feature(features.requires_grad_())
        return both_ways(lambda: layer(mapped).features, (features, layer.weight), incoming)

    for channels, share in TRITON_SHARE.items():
        shapes = (len(indices), channels), (channels, 3, 3, 3, channels), (len(indices), channels)
        tensors = [torch.randn(shape, device="cuda").to(PRECISIONS[name]) / 8 for shape in shapes]
        exact, own_call = call(own, *(tensor.double() for tensor in tensors))(), call(own, *tensors)
        for got, expected in zip(own_call(), exact, strict=True):
            check(f"{channels} channels", got, expected, TOLERANCES[name])
        parts, of_spconv = kernel_times(own_call, 3), kernel_time(call(peer, *tensors), 3)
        ours.append(sum(parts.values()))
        theirs.append(of_spconv * (share if name == "fp16" else 1))
        table.row(
            str(channels), *(figures([value]) for value in (ours[-1], of_spconv, theirs[-1], theirs[-1] / ours[-1]))
        )
        print_kernels(parts, kernels)
    table.row("Geometric mean", "", "", "", figures([mean_ratio(theirs, ours)]))


def training_step(package: Any, network: str, name: str) -> Work:
    scene, indices = ENCODERS[network], ENCODERS[network].voxels().cuda()
    features = torch.randn(len(indices), 4, device="cuda").to(PRECISIONS[name])
    model = encoder(package, network, residuals=False).to(features).train()
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        model(fresh(package, scene, features, indices)).features.float().square().mean().backward()
        optimiser.step()

    return step


def on_gpu(name: str, kernels: bool) -> None:
    table = Table(f"A training step from Python, wall time in µs, {name}", ["Encoder", "Tenon", "spconv", "Ratio"])
    for network in ENCODERS:
        ours, theirs = (wall_time(training_step(package, network, name)) for package in (own, peer))
        table.row(network, *(figures([value]) for value in (ours, theirs, theirs / ours)))
    sparse_layers(name, kernels)
    deform_layers(name, kernels)


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--precision", choices=PRECISIONS, help="only this one")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        pairs: dict[str, tuple[Work, Work]] = {
            case.name: deform_calls(case, "cpu", "fp32") for case in (*SMALL, LARGE[1])
        }
        compare_wall("Deformable layers with backward on the CPU, wall time in µs, fp32", "torchvision", pairs)
    elif arguments.precision is None:
        for each in PRECISIONS:
            subprocess.run([sys.executable, *sys.argv, "--precision", each], check=True)
    else:
        spconv.constants.SPCONV_ALLOW_TF32 = arguments.precision == "tf32"
        with precision(arguments.precision):
            on_gpu(arguments.precision, arguments.kernels)
