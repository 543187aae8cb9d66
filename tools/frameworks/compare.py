"""Runs the frameworks' own models, unedited, on their peers and then on Tenon, from the peer's checkpoint.

Usage: compare.py [FOLDER], where the folder holds checkouts named OpenPCDet, Pointcept, octformer and TRELLIS.
"""

import copy
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import absent
import torch
from cases import CASES, Case
from torch import Tensor, nn

TOLERANCE = 1e-12


def _results(case: Case) -> dict[str, Tensor]:
    features = case.features.clone().requires_grad_()
    torch.manual_seed(1)
    output = case.call(features)
    (output * torch.randn(output.shape)).sum().backward()
    gradients = [x.grad.flatten() for x in case.model.parameters() if x.grad is not None]
    assert features.grad is not None
    return {"output": output.detach(), "input's gradient": features.grad, "weights' gradient": torch.cat(gradients)}


def _prepare_peer(model: nn.Module) -> None:
    """A CUDA build of spconv needs telling that there is no GPU."""
    importlib.import_module("spconv.pytorch.ops").get_current_stream = lambda: 0  # type: ignore[attr-defined]
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "algo")]
    for layer in layers:
        layer.algo = type(layer.algo).Native


def _run(framework: str, folder: Path) -> int:
    absent.install()
    torch.set_num_threads(1)  # spconv's CPU layers are right only on one.
    # In float32, rounding moves a few values across a ReLU's corner, which changes gradients by a thousandth.
    torch.set_default_dtype(torch.float64)
    on_tenon, failures = "tenon" in sys.modules, 0
    for name, build in CASES[framework].items():
        torch.manual_seed(0)
        case, file = build(), folder / f"{name}.pt"
        # Training's batch statistics keep a random network's values in range.
        case.model.train()
        if not on_tenon:
            _prepare_peer(case.model)
            checkpoint = copy.deepcopy(case.model.state_dict())
            torch.save({"checkpoint": checkpoint, "features": case.features, "results": _results(case)}, file)
            continue
        peer = torch.load(file)
        case.model.load_state_dict(peer["checkpoint"])
        layers = sum(type(module).__module__.startswith("tenon.") for module in case.model.modules())
        errors = {
            key: float((x - peer["results"][key]).norm() / peer["results"][key].norm())
            for key, x in _results(case._replace(features=peer["features"])).items()
        }
        passed = layers > 0 and all(error <= TOLERANCE for error in errors.values())
        failures += not passed
        figures = ", ".join(f"{key} {error:.1e}" for key, error in errors.items())
        print(f"{'ok' if passed else 'FAILED'}: {name}, {layers} of Tenon's modules; {figures}", flush=True)
    return failures


def main() -> int:
    if sys.argv[1:2] == ["--run"]:
        return _run(sys.argv[2], Path(sys.argv[3]))
    failures = 0
    for framework in CASES:
        source = Path(*sys.argv[1:2], framework).resolve()
        if not source.is_dir():
            print(f"skipped: {', '.join(CASES[framework])}: there is no {source}")
            continue
        paths = os.pathsep.join([os.environ.get("PYTHONPATH", ""), *([str(source)] if framework else [])])
        with tempfile.TemporaryDirectory() as folder:
            for launcher in ([], ["-m", "tenon", "run"]):
                command = [sys.executable, "-W", "ignore", *launcher, __file__, "--run", framework, folder]
                # One of OpenPCDet's data sets scripts a function of kornia's that today's kornia cannot.
                environment = os.environ | {"PYTHONPATH": paths, "OCNN_DISABLE_TRITON": "1", "PYTORCH_JIT": "0"}
                if subprocess.run(command, env=environment).returncode:
                    failures += 1
                    break
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
