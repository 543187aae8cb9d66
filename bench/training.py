"""Forward plus backward: deformable layers against torchvision, sparse layers and encoders against spconv."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import spconv.constants
import spconv.pytorch as peer
import tenon
import tenon.spconv as own
import torch
import torchvision
from deform import LARGE, SMALL, Case
from encoders import ROOM_X4, encoder
from measure import Run, Work, wall_times
from sparse import ENCODERS, WIDTHS, floor, fresh
from tables import Row, Table
from torch import Tensor

Gradients = Callable[[], Sequence[Tensor]]


def both_ways(forward: Callable[[], Tensor], inputs: Sequence[Tensor], incoming: Tensor) -> Gradients:
    return lambda: torch.autograd.grad(forward(), inputs, incoming)


def deformable_layer(run: Run, case: Case) -> Row:
    def call(package: Any, tensors: dict[str, Tensor]) -> Gradients:
        inputs = [tensor.requires_grad_() for tensor in tensors.values()]
        return both_ways(case.call(package, tensors), inputs, incoming.to(inputs[0]))

    tensors, incoming = case.tensors(run), torch.randn(case.output_shape, device=run.device).to(run.dtype)
    exact = call(torchvision.ops, {key: value.double() for key, value in tensors.items()})()
    own_call, variants = call(tenon, tensors), {}
    for key, got, expected in zip(tensors, own_call(), exact, strict=True):
        run.check(f"{case.name} {key}", got, expected)
    ours, theirs = run.times(own_call, call(torchvision.ops, tensors))
    if run.on_gpu:
        torch.use_deterministic_algorithms(True)
        # Otherwise the mode also fills every new tensor, which is no part of Tenon's work.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        variants["Deterministic"] = run.times(own_call)[0]
        torch.use_deterministic_algorithms(False)
    table = Table(f"Deformable layers with backward, {run.clock}", mean=True)
    return Row(table, case.name, ours, {"torchvision": theirs}, case.floor(run, tensors, backward=True), variants)


def sparse_layers(run: Run) -> Iterator[Row]:
    table = Table("A submanifold layer with backward, kernel time", mean=True)
    indices = ROOM_X4.voxels().to(run.device)

    def call(package: Any, features: Tensor, weight: Tensor, incoming: Tensor) -> Gradients:
        layer = package.SubMConv3d(len(weight), len(weight), 3, bias=False, indice_key="k").to(features)
        layer.load_state_dict({"weight": weight})
        mapped = layer(fresh(package, ROOM_X4, features, indices)).replace_feature(features.requires_grad_())
        return both_ways(lambda: layer(mapped).features, (features, layer.weight), incoming)

    for channels in WIDTHS:
        shapes = (len(indices), channels), (channels, 3, 3, 3, channels), (len(indices), channels)
        tensors = [torch.randn(shape, device=run.device).to(run.dtype) / 8 for shape in shapes]
        exact, own_call = call(own, *(tensor.double() for tensor in tensors))(), call(own, *tensors)
        for got, expected in zip(own_call(), exact, strict=True):
            run.check(f"{channels} channels", got, expected)
        ours, theirs = run.times(own_call, call(peer, *tensors))
        least = 3 * floor(run, own.SubMConv3d(channels, channels, 3), ROOM_X4, indices)
        yield Row(table, f"{channels} channels", ours, {"spconv": theirs}, least)


def training_step(run: Run, package: Any, network: str) -> Work:
    scene, indices = ENCODERS[network], ENCODERS[network].voxels().to(run.device)
    features = torch.randn(len(indices), 4, device=run.device).to(run.dtype)
    model = encoder(package, network, residuals=False).to(features).train()
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        model(fresh(package, scene, features, indices)).features.float().square().mean().backward()
        optimiser.step()

    return step


def rows(run: Run) -> Iterator[Row]:
    if not run.on_gpu:
        yield from (deformable_layer(run, case) for case in (*SMALL, LARGE[1]))
        return
    spconv.constants.SPCONV_ALLOW_TF32 = run.precision == "tf32"
    for network, scene in ENCODERS.items():
        ours, theirs = wall_times(*(training_step(run, package, network) for package in (own, peer)))
        least = 3 * floor(run, encoder(own, network), scene, scene.voxels().to(run.device))
        yield Row(Table("A training step from Python, wall time"), network, ours, {"spconv": theirs}, least)
    yield from sparse_layers(run)
    yield from (deformable_layer(run, case) for case in LARGE)
