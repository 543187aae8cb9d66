"""Builds Tenon's libraries with cargo, and the bridge to them. Neither needs PyTorch."""

import os
import re
import shutil
import subprocess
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


class BuildWithCargo(build_ext):  # type: ignore[misc, unused-ignore]
    def build_extension(self, ext: Extension) -> None:
        if shutil.which("cargo") is None:
            raise RuntimeError("building Tenon needs Rust's cargo on the PATH")
        packages = [f"--package=tenon-{library}-capi" for library in LIBRARIES]
        subprocess.run(["cargo", "build", "--release", "--locked", *packages], cwd=ROOT, check=True)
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
    ext_modules=[bridge],
    cmdclass={"build_ext": BuildWithCargo},
    options={"build": {"build_base": "build/setuptools"}, "bdist_wheel": {"py_limited_api": "cp310"}},
)
