"""Checks, on the stand-in driver, that a build's launches fit the shared memory of each GPU that it has kernels for.

A PTX build on a newer card cannot show this, because the card has more.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

DRIVER = Path(__file__).resolve().parent.parent / "tests/stand_in/driver.c"


def static_shared_bytes(cargo_folder: Path, architecture: int) -> dict[str, int]:
    """Each kernel's, from the reports of ptxas that the build keeps."""
    reports = sorted(cargo_folder.glob("build/tenon-*/out/*.log"), key=lambda path: path.stat().st_mtime)
    pattern = rf"entry function '(\w+)' for 'sm_{architecture}a?'.*?Used ([^\n]*)"
    found = re.findall(pattern, "".join(path.read_text() for path in reports), re.DOTALL)
    return {name: sum(map(int, re.findall(r"(\d+) bytes smem", usage))) for name, usage in found}


def check(cargo_folder: Path, architecture: int, kernels: dict[str, int], seeds: int, image: int | None = None) -> str:
    """``image`` is the architecture of the kernels that the driver loads, if that is not the GPU's own."""
    with tempfile.TemporaryDirectory() as folder:
        driver, table = Path(folder, "libcuda.so.1"), Path(folder, "kernels")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", DRIVER, "-o", driver], check=True)
        Path(folder, "libcuda.so").symlink_to(driver)
        table.write_text("".join(f"{name} {size}\n" for name, size in kernels.items()))
        settings = {"LD_LIBRARY_PATH": folder, "STAND_IN_CAPABILITY": str(architecture), "STAND_IN_KERNELS": str(table)}
        settings["STAND_IN_IMAGE"] = str(image or architecture)
        command = [str(cargo_folder / "tenon-stress"), "launches", str(seeds)]
        done = subprocess.run(command, env=os.environ | settings, text=True, capture_output=True)
    if done.returncode != 0:
        raise SystemExit(f"a launch fails on sm_{architecture}:\n{done.stderr}")
    return f"sm_{architecture}: {done.stdout.strip()}"
