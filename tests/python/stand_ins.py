"""Builds the stand-in libraries, and runs programs among them."""

import os
import subprocess
from pathlib import Path

import pytest
import tenon

SOURCES = Path(__file__).parent.parent / "stand_in"


def build(path, source="cublas.c", minor=0):
    """A stand-in named `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        "-Wno-unused-value",
        f"-DMINOR={minor}",
        f"-Wl,-soname,{path.name}",
    ]
    needs_driver = ["-Wl,--no-as-needed", f"-L{path.parent}", "-l:libcuda.so.1"] * (
        source == "cublas.c" and path.with_name("libcuda.so.1").exists()
    )
    subprocess.run([*command, SOURCES / source, "-o", path, *needs_driver], check=True)
    return path


def machine(folder):
    """The environment of a machine with the stand-in driver and cuBLAS."""
    if "sm_90a" not in tenon.build_info():
        pytest.skip("needs a build with kernels for 90a")
    # The tests' own loader tries the bare name first.
    (folder / "libcuda.so").symlink_to(build(folder / "libcuda.so.1", "driver.c"))
    build(folder / "libcublas.so.13")
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


def run(*command, **environment):
    return subprocess.run([str(word) for word in command], env=os.environ | environment, text=True, capture_output=True)
