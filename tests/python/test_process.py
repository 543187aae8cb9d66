"""The scenarios of tests/cpp/process.cpp. Each must end with exit code 0 and no output."""

import shutil
from pathlib import Path

import pytest
import stand_ins


def passes(scenario, **environment):
    program = Path(shutil.which("process"))
    done = stand_ins.run(program, program.with_name("libprocess_module.so"), scenario, **environment)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize("scenario", ["threads", "exit", "shutdown", "ruined", "two-gpus", "out-of-memory", "unload"])
def test_on_the_stand_in(tmp_path, scenario):
    passes(scenario, **stand_ins.machine(tmp_path))


@pytest.mark.parametrize("scenario", ["exit", "ruined", "unload"])
def test_on_a_gpu(cuda, scenario):
    passes(scenario)


@pytest.mark.parametrize(
    ("setting", "message", "problems"),
    [
        ({"STAND_IN_VERSION": "11080"}, "too old: it supports CUDA 11.8", "1"),
        ({"STAND_IN_INIT": "34"}, "take the stubs folder off the library path", "1"),
        ({"STAND_IN_INIT": "100"}, "check CUDA_VISIBLE_DEVICES", "0"),
        ({"STAND_IN_CAPABILITY": "52"}, "rebuild it with 52 in TENON_CUDA_ARCHS", "2"),
        (None, "no NVIDIA driver", "0"),
    ],
)
def test_an_unusable_gpu_is_explained_and_the_cpu_works(tmp_path, setting, message, problems):
    environment = stand_ins.machine(tmp_path)
    if setting is None:
        (tmp_path / "libcuda.so.1").write_bytes(b"")
    passes("unavailable", EXPECTED=message, PROBLEMS=problems, **environment, **(setting or {}))
