"""Builds Tenon's libraries with cargo, and the libtorch adapter against the installed PyTorch."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
TORCH = Path(torch.__file__).parent


def setting(file: str, pattern: str) -> str:
    found = re.search(pattern, (ROOT / file).read_text(), re.MULTILINE)
    if found is None:
        raise RuntimeError(f"{file} has no line like {pattern}")
    return found[1]


LIBRARIES = setting("cmake/TenonTargets.cmake", r"^set\(TENON_LIBRARIES (.+)\)").split()
SO_VERSION = setting("cmake/TenonTargets.cmake", r"^set\(TENON_SOVERSION (.+)\)")
OPTIMISATION = [] if re.search(r"(^|\s)-O", os.environ.get("CXXFLAGS", "")) else ["-O2"]
CARGO_TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


class BuildWithCargo(build_ext):  # type: ignore[misc, unused-ignore]
    def get_ext_filename(self, fullname: str) -> str:
        # The adapter does not use Python's C API, so its name has no interpreter tag.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if shutil.which("cargo") is None:
            raise RuntimeError("building Tenon needs Rust's cargo on the PATH")
        packages = [f"--package=tenon-{library}" for library in LIBRARIES]
        subprocess.run(["cargo", "build", "--release", "--locked", *packages], cwd=ROOT, check=True)
        self.copy_libraries()
        super().build_extension(ext)

    def copy_extensions_to_source(self) -> None:
        """For `pip install -e`."""
        super().copy_extensions_to_source()
        self.copy_libraries()

    def copy_libraries(self) -> None:
        package = Path(self.get_ext_fullpath(adapter.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        for name in (f"libtenon_{library}.so" for library in LIBRARIES):
            shutil.copy(CARGO_TARGET / "release" / name, package / f"{name}.{SO_VERSION}")


adapter = Extension(
    "tenon.libtenon_torch",
    sources=["python/adapter.cpp"],
    depends=[str(path) for path in [*(ROOT / "include").rglob("*.h*"), TORCH / "version.py"]],
    include_dirs=[str(ROOT / "include")],
    define_macros=[("_GLIBCXX_USE_CXX11_ABI", str(int(torch.compiled_with_cxx11_abi())))],
    extra_compile_args=[
        *["-std=c++17", *OPTIMISATION, "-g0", "-fopenmp", "-fvisibility=hidden", "-Wall", "-Wextra"],
        *[f"-isystem{TORCH / path}" for path in ("include", "include/torch/csrc/api/include")],
    ],
    library_dirs=[str(CARGO_TARGET / "release"), str(TORCH / "lib")],
    libraries=[*(f"tenon_{library}" for library in LIBRARIES), "c10", "torch_cpu", "dl"],
    extra_link_args=["-fopenmp", "-s", "-Wl,-rpath,$ORIGIN"],
)

setup(
    version=setting("Cargo.toml", r'^version = "(.+)"'),
    ext_modules=[adapter],
    cmdclass={"build_ext": BuildWithCargo},
    options={"build": {"build_base": "build/setuptools"}},
)
