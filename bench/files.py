"""Sparse encoders from their network files, against spconv. It needs the scans in TENON_DATA, and network_bench."""

import copy
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import spconv.constants
import spconv.pytorch as peer
import tenon
import tenon.spconv as own
import torch
from encoders import by_coordinate, encoder
from measure import TOLERANCES, Run, Work, wall_times
from safetensors.torch import save_file
from sparse import ENCODERS, fresh
from tables import Row, Table


def calls(run: Run, name: str) -> tuple[Work, Work, tenon.Network, float]:
    """Tenon's, spconv's, the network, and on a GPU the microseconds of a frame from C++."""
    scene, (theirs, ours) = ENCODERS[name], (encoder(package, name, residuals=False) for package in (peer, own))
    ours.load_state_dict(theirs.state_dict())
    indices = scene.voxels()
    features = torch.randn(len(indices), 4).to(run.dtype)
    with tempfile.TemporaryDirectory() as folder:
        file, inputs = Path(folder, "encoder.onnx"), Path(folder, "inputs")
        tenon.export(ours.to(features), fresh(own, scene, features[:100], indices[:100]), file)
        save_file({"features": features, "indices": indices}, inputs)
        network, command = tenon.Network(file, run.device), ["network_bench", str(file), str(inputs), str(scene.copies)]
        from_cpp = float(subprocess.check_output(command)) if run.on_gpu else 0.0
    features, indices = features.to(run.device), indices.to(run.device)
    own_call, theirs = partial(network, features, indices, scene.copies), theirs.to(features)
    own_call()
    # Rounding builds up over the layers, and in half precision spconv's own error would hide Tenon's.
    expected = copy.deepcopy(theirs).float()(fresh(peer, scene, features.float(), indices))
    run.check(name, by_coordinate(own_call())[1], by_coordinate(expected)[1].double(), 30 * TOLERANCES[run.precision])
    return own_call, lambda: theirs(fresh(peer, scene, features, indices)), network, from_cpp


def rows(run: Run) -> Iterator[Row]:
    spconv.constants.SPCONV_ALLOW_TF32 = False
    if not run.on_gpu:
        # spconv's results are wrong on more than one thread.
        torch.set_num_threads(1)
    encoders = {name: calls(run, name) for name in ENCODERS}
    own_times = {name: wall_times(ours)[0] for name, (ours, *_) in encoders.items()}
    for name, (_, theirs, network, from_cpp) in encoders.items():
        peers = {"spconv's kernels" if run.on_gpu else "spconv": run.times(theirs)[0]}
        time, variants = (from_cpp, {"From Python": own_times[name]}) if run.on_gpu else (own_times[name], {})
        yield Row(Table("Encoders from a file, wall time"), name, time, peers, None, variants)
        yield Row(Table("Their arenas, MiB", is_time=False), name, network.arena_bytes / 2**20, {})
