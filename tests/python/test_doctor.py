"""The doctor on broken machines, which the stand-ins play."""

import json
import os
import sys

import pytest
import stand_ins
from stand_ins import build, run


@pytest.fixture
def doctor(tmp_path):
    """Returns each problem's message by its code."""
    environment = stand_ins.machine(tmp_path)

    def examine(*arguments, **settings):
        done = run("tenon-doctor", "--json", *arguments, **(environment | settings))
        problems = {problem["code"]: problem["message"] for problem in json.loads(done.stdout)["problems"]}
        assert (done.returncode, done.stderr) == (int(bool(problems)), "")
        assert all(
            message in run("tenon-doctor", *arguments, **(environment | settings)).stdout
            for message in problems.values()
        )
        return problems

    return examine


@pytest.mark.parametrize("program", [["tenon-doctor"], [sys.executable, "-m", "tenon", "doctor"]])
def test_this_machine_is_healthy(device, program):
    done = run(*program, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    on = "GPU 0" if device.type == "cuda" else "the CPU"
    assert [test["library"] for test in report["self_tests"] if test["device"] == on and test["passed"]] == [
        "deform",
        "sparse",
        "distance",
        "network",
        "features",
    ]


def test_gpus_and_libraries_are_listed(tmp_path):
    environment, light = stand_ins.machine(tmp_path), build(tmp_path / "libcublasLt.so.13")
    done = run("tenon-doctor", "--no-self-test", "libcublas.so.13", light, **environment)
    assert done.returncode == 0
    for line in (
        "driver: for CUDA 13.0",
        "GPU 1: Stand-in, sm_90, kernels for 90",
        f"mapped: cublasLt 13.0.0 at {light}",
    ):
        assert line in done.stdout.splitlines()


def test_a_gpu_that_computes_wrongly_fails_the_self_test(doctor):
    assert "features fails on GPU 1" in doctor()["self-test"]


def test_two_copies_of_cublas_are_named(doctor, tmp_path):
    copies = tmp_path / "libcublas.so.13", build(tmp_path / "torch/libcublas-3f1a.so.12", minor=4)
    message = doctor("--no-self-test", *copies)["two-cublas"]
    assert f"{copies[0]} (13.0.0) and {copies[1]} (13.4.0)" in message and "remove CUDA::cublas" in message


def test_a_mismatched_cublaslt_is_named(doctor, tmp_path):
    light = build(tmp_path / "libcublasLt.so.13", minor=1)
    assert f"{light} (13.1.0)" in doctor("--no-self-test", "libcublas.so.13", light)["cublas-mismatch"]


@pytest.mark.parametrize("folder", ["site/torch/lib", "site/nvidia/cu13/lib"])
def test_a_toolkit_that_shadows_libtorchs_is_named(doctor, tmp_path, folder):
    libtorch, own = build(tmp_path / "site/torch/lib/libtorch_cuda.so"), build(tmp_path / folder / "libcublas.so.13")
    assert doctor("--no-self-test", own, libtorch) == {}
    assert (
        f"shadows libtorch's {own}; take {tmp_path} off"
        in doctor("--no-self-test", "libcublas.so.13", libtorch)["shadowed"]
    )


def test_a_stub_is_named(doctor, tmp_path):
    stub = build(tmp_path / "stubs/libcuda.so.1", "driver.c")
    assert f"{stub} is a toolkit's stub" in doctor(LD_LIBRARY_PATH=str(stub.parent), STAND_IN_INIT="34")["stub"]


def test_an_old_driver_is_named(doctor, tmp_path):
    assert "update the driver" in doctor(STAND_IN_VERSION="11080")["old-driver"]
    runtime = build(tmp_path / "libcudart.so.99")
    assert f"too old for {runtime}" in doctor("--no-self-test", runtime)["old-driver"]


@pytest.mark.parametrize("argument", ["--jsno", "missing.so"])
def test_misuse_has_its_own_exit_code(argument):
    done = run("tenon-doctor", argument)
    assert done.returncode == 2 and argument in done.stderr and not done.stdout


def test_the_doctor_runs_where_pytorch_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: cublasLtGetEnvironmentMode')")
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    done = run(sys.executable, "-m", "tenon", "doctor", PYTHONPATH=path)
    assert done.returncode == 1 and "self-test: deform on the CPU passed" in done.stdout
    assert done.stderr == "problem: Tenon cannot be imported: undefined symbol: cublasLtGetEnvironmentMode\n"
    assert "ImportError: undefined symbol" in run(sys.executable, "-m", "tenon.ocnn.conv", PYTHONPATH=path).stderr
