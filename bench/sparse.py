"""Sparse encoders against spconv. It needs the scans in TENON_DATA, and encoder_bench on the PATH."""

import copy
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import spconv.constants
import spconv.pytorch as peer
import tenon.spconv as own
import torch
from encoders import LIDAR, LIDAR_X8, Scene, by_coordinate, encoder
from measure import TOLERANCES, Run, Work, wall_times
from safetensors.torch import save_file
from tables import Row, Table
from torch import Tensor, nn

ENCODERS = {"second": LIDAR, "centerpoint": LIDAR_X8}


def fresh(package: Any, scene: Scene, features: Tensor, indices: Tensor) -> Any:
    return package.SparseConvTensor(features, indices, list(scene.shape), scene.copies)


def floor(run: Run, model: nn.Module, scene: Scene, indices: Tensor) -> float:
    """Of the convolutions in one of Tenon's models. A layer of ones on features of ones counts each one's pairs."""
    x, total = fresh(own, scene, torch.ones(len(indices), 1, device=run.device), indices), 0.0
    for conv in (module for module in model.modules() if isinstance(module, own.SubMConv3d | own.SparseConv3d)):
        counter = type(conv)(1, 1, conv.kernel_size, conv.stride, conv.padding, bias=False).to(run.device)
        nn.init.ones_(counter.weight)
        with torch.no_grad():
            y = counter(x)
        values = len(x.features) * conv.in_channels + len(y.features) * conv.out_channels + conv.weight.numel()
        products = float(y.features.double().sum()) * conv.weight.numel() / counter.weight.numel()
        total += run.floor(2 * products, values * run.dtype.itemsize)
        x = y.replace_feature(torch.ones_like(y.features))
    return total


def checked_calls(
    run: Run, name: str, models: tuple[Any, Any], inputs: tuple[Scene, Tensor, Tensor], tolerances: int
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Calls of Tenon's model and spconv's, maps included, once they agree within this many tolerances."""

    def call(package: Any, model: Any) -> Any:
        return model(fresh(package, *inputs))

    own_call, peer_call = partial(call, own, models[0]), partial(call, peer, models[1])
    # In half precision spconv's own error would hide Tenon's.
    scene, features, indices = inputs
    expected = copy.deepcopy(models[1]).float()(fresh(peer, scene, features.float(), indices))
    run.check(
        name, by_coordinate(own_call())[1], by_coordinate(expected)[1].double(), tolerances * TOLERANCES[run.precision]
    )
    return own_call, peer_call


class Encoder(NamedTuple):
    ours: Work
    theirs: Work
    for_cpp: dict[str, Tensor]
    floor: float


def checked_encoder(run: Run, network: str) -> Encoder:
    scene, (theirs, ours) = ENCODERS[network], (encoder(package, network, residuals=False) for package in (peer, own))
    ours.load_state_dict(theirs.state_dict())
    indices = scene.voxels().to(run.device)
    features = torch.randn(len(indices), 4, device=run.device).to(run.dtype)
    ours, theirs = ours.to(features), theirs.to(features)

    # Rounding builds up over the layers, in both.
    own_call, peer_call = checked_calls(run, network, (ours, theirs), (scene, features, indices), 30)
    tensors = {**ours.state_dict(), "features": features, "coordinates": indices, "expected": own_call().features}
    return Encoder(own_call, peer_call, tensors, floor(run, ours, scene, indices))


def peak_mib(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def from_cpp(run: Run, network: str, calls: Encoder) -> Row:
    with tempfile.NamedTemporaryFile() as file:
        save_file(calls.for_cpp, file.name)
        printed = subprocess.check_output(["encoder_bench", file.name, network, run.precision])
    graph, eager, exact, error = map(float, printed.split())
    if not error <= 30 * TOLERANCES[run.precision]:
        raise RuntimeError(f"{network} from C++: the relative error is {error:.2e}")
    peers = {"spconv's kernels": run.times(calls.ours, calls.theirs)[1]}
    return Row(
        Table("Encoders from C++, wall time"), network, graph, peers, calls.floor, {"Eager": eager, "Exact": exact}
    )


def scaling(run: Run) -> Iterator[Row]:
    model = encoder(own, "centerpoint", residuals=False).to(run.device)
    for scene in (LIDAR_X8, LIDAR_X8._replace(shape=(41, 14400, 14400)), LIDAR._replace(copies=80)):
        indices = scene.voxels().to(run.device)
        features = torch.randn(len(indices), 4, device=run.device)

        def work(inputs: tuple[Scene, Tensor, Tensor] = (scene, features, indices)) -> Any:
            return model(fresh(own, *inputs))

        case = f"{len(indices):,} voxels in {scene.shape}"
        yield Row(Table("CenterPoint at scale from Python, wall time"), case, wall_times(work)[0], {})
        yield Row(Table("CenterPoint at scale, peak MiB", is_time=False), case, peak_mib(work), {})


def on_cpu(run: Run) -> Iterator[Row]:
    for network in ENCODERS:
        # spconv's results are wrong on more than one thread.
        torch.set_num_threads(1)
        calls = checked_encoder(run, network)
        ours, theirs = wall_times(calls.ours, calls.theirs)
        torch.set_num_threads(2)
        variants = {"On two threads": wall_times(calls.ours)[0]}
        table = Table("Encoders from Python on one thread, wall time", mean=True)
        yield Row(table, network, ours, {"spconv": theirs}, calls.floor, variants)


def rows(run: Run) -> Iterator[Row]:
    spconv.constants.SPCONV_ALLOW_TF32 = run.precision == "tf32"
    if not run.on_gpu:
        yield from on_cpu(run)
        return
    encoders = {network: checked_encoder(run, network) for network in ENCODERS}
    for network, calls in encoders.items():
        ours, theirs = wall_times(calls.ours, calls.theirs)
        yield Row(Table("Encoders from Python, wall time"), network, ours, {"spconv": theirs}, calls.floor)
        ours, theirs = peak_mib(calls.ours), peak_mib(calls.theirs)
        yield Row(Table("Encoders from Python, peak MiB", is_time=False), network, ours, {"spconv": theirs})
    if run.precision == "fp32":
        yield from scaling(run)
    yield from (from_cpp(run, network, calls) for network, calls in encoders.items())
