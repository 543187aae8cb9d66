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
from encoders import encoder
from measure import Run, Work, wall_times
from sparse import ENCODERS, floor, fresh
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
    yield from (deformable_layer(run, case) for case in LARGE)
