"""Builds Tenon's libraries with cargo, and the bridge to them. Neither needs PyTorch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def setting(file: str, pattern: str) -> str:
    found = re.search(pattern, (ROOT / file).read_text(), re.MULTILINE)
    if found is None:
        raise RuntimeError(f"{file} has no line like {pattern}")
    return found[1]


LIBRARIES = setting("cmake/TenonTargets.cmake", r"^set\(TENON_LIBRARIES (.+)\)").split()
SO_VERSION = setting("cmake/TenonTargets.cmake", r"^set\(TENON_SOVERSION (.+)\)")
OPTIMISATION = [] if re.search(r"(^|\s)-O", os.environ.get("CXXFLAGS", "")) else ["-O2"]
CARGO_TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


def nvcc() -> str | None:
    """The one named, a toolkit's, or the one that pip has fetched."""
    if named := os.environ.get("TENON_NVCC"):
        return named
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [os.environ.get("CUDACXX", ""), *(f"{home}/bin/nvcc" for home in homes if home), "nvcc"]
    candidates += ["/usr/local/cuda/bin/nvcc", *(f"{folder}/nvidia/cu13/bin/nvcc" for folder in sys.path)]
    for program in filter(None, map(shutil.which, candidates)):
        found = re.search(
            r"release (\d+)", subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        )
        if found and int(found[1]) >= 12:
            return program
    return None


class BuildWithCargo(build_ext):  # type: ignore[misc, unused-ignore]
    def build_extension(self, ext: Extension) -> None:
        if shutil.which("cargo") is None:
            raise RuntimeError("building Tenon needs Rust's cargo on the PATH")
        # tenon-run is not built, but naming it gives the dependencies CMake's features, so that both share their work.
        packages = ["--lib", "--package=tenon-run", *(f"--package=tenon-{library}-capi" for library in LIBRARIES)]
        environment = os.environ | {"TENON_NVCC": nvcc() or ""}
        subprocess.run(["cargo", "build", "--release", "--locked", *packages], cwd=ROOT, env=environment, check=True)
        self.copy_libraries()
        super().build_extension(ext)

    def copy_extensions_to_source(self) -> None:
        """For `pip install -e`."""
        super().copy_extensions_to_source()
        self.copy_libraries()

    def copy_libraries(self) -> None:
        """With their C headers, from which the package learns their structs."""
        package = Path(self.get_ext_fullpath(bridge.name)).parent
        (package / "include/tenon").mkdir(parents=True, exist_ok=True)
        for name in (f"libtenon_{library}.so" for library in LIBRARIES):
            shutil.copy(CARGO_TARGET / "release" / name, package / f"{name}.{SO_VERSION}")
        for header in ROOT.glob("include/tenon/*.h"):
            shutil.copy(header, package / "include/tenon")


bridge = Extension(
    "tenon._bridge",
    sources=sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("python/bridge/*.cpp")),
    depends=[str(path) for path in [*ROOT.glob("include/tenon/*.h"), *ROOT.glob("python/bridge/*.hpp")]],
    include_dirs=[str(ROOT / "include")],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    extra_compile_args=["-std=c++17", *OPTIMISATION, "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"],
    extra_link_args=["-s"],
)

setup(
    version=setting("Cargo.toml", r'^version = "(.+)"'),
    setup_requires=[] if nvcc() else (ROOT / "tools/requirements-nvcc.txt").read_text().split(),
    ext_modules=[bridge],
    cmdclass={"build_ext": BuildWithCargo},
    options={"build": {"build_base": "build/setuptools"}, "bdist_wheel": {"py_limited_api": "cp310"}},
)
