"""Gathers the built tests, examples and benchmarks into a folder that runs without Rust or a network.

With --release, its libraries are those of the archive in dist/, and its Rust tests have their kernels.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import dist

ROOT = Path(__file__).resolve().parent.parent
DATA = ["aliked/aliked-n16.safetensors", "aliked/golden/*.safetensors", "aliked/images/*.png", "clouds/*.bin"]
TRAINED = ["aliked-*.pth", "*_lightglue.pth"]
OPTIMISED = ["--release", "--locked", *dist.WHOLE_WORKSPACE]


def rust_programs(environment: dict[str, str]) -> list[tuple[str, Path]]:
    """The folder and path of each integration test and example."""
    command = ["cargo", "test", *OPTIMISED, "--no-run", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    folders = {"test": "rust-tests", "example": "tuning"}
    built = [
        (message["target"]["kind"][0], message["executable"])
        for message in map(json.loads, lines)
        if message.get("executable")
    ]
    return [(folders[kind], Path(path)) for kind, path in built if kind in folders]


def take_release(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(ROOT / f"dist/{dist.archive_name()}.tar.gz", folder)
        prefix = Path(folder, dist.archive_name())
        for library in target.glob("site/tenon/libtenon_*"):
            shutil.copy(prefix / "lib" / library.name, library)
        shutil.copytree(prefix / "bin", target / "cpp-tests", dirs_exist_ok=True)


def bundle(target: Path, is_release: bool) -> None:
    environment = os.environ | (dist.CARGO_SETTINGS if is_release else {})
    programs, built = rust_programs(environment), (dist.CARGO_FOLDER if is_release else ROOT / "target") / "release"
    programs += [("examples", path) for path in ROOT.glob("build/examples/bin/*")]
    programs += [("cpp-tests", path) for path in ROOT.glob("build/cpp-tests/bin/*")]
    subprocess.run(["cargo", "build", *OPTIMISED], cwd=ROOT, env=environment, check=True)
    if (target / "run").exists():
        shutil.rmtree(target)
    target.mkdir(parents=True)
    shutil.copy(ROOT / "tools/gpu-suite", target / "run")
    for folder, path in programs:
        (target / folder).mkdir(exist_ok=True)
        subprocess.run(["strip", path, "-o", target / folder / path.name.split("-")[0]], check=True)
    for name in ("tenon-doctor", "tenon-run", "tenon-stress"):
        subprocess.run(["strip", built / name, "-o", target / "cpp-tests" / name], check=True)
    nvcc, planted = Path(os.environ["TENON_NVCC"]), ROOT / "tests/cpp/planted.cu"
    options = ["-arch=compute_75", f"-L{nvcc.parent.parent}/lib", "-Wno-deprecated-gpu-targets"]
    subprocess.run([nvcc, *options, planted, "-o", target / "cpp-tests/planted"], check=True)
    for library in ("libpng16.so.16", "libturbojpeg.so.0"):
        for path in ROOT.glob(f".deps/images/lib/{library}"):
            shutil.copy(path, target / "cpp-tests")
    # The Python package holds the libraries, which the programs use too.
    for source in ("build/site/tenon", "tests/python", "tests/formats", "bench", "docs"):
        shutil.copytree(
            ROOT / source, target / source.removeprefix("build/"), ignore=shutil.ignore_patterns("__pycache__")
        )
    if is_release:
        take_release(target)
    shutil.copy(ROOT / "examples-cpp/network_file/heights.onnx", target)
    shutil.copy(ROOT / "tests/conftest.py", target / "tests")
    data = Path(os.environ.get("TENON_DATA", "../shared/data"))
    for path in (path for pattern in DATA for path in data.glob(pattern)):
        copy = target / "data" / path.relative_to(data)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    # The GPU machine may have no network. `make test` has fetched them, unless it could not.
    for path in (path for name in TRAINED for path in ROOT.glob(f".deps/test-weights/{name}")):
        (target / ".deps/test-weights").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target / ".deps/test-weights")
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    print(f"{target}: {size / 2**20:.0f} MiB; copy it to the GPU machine and start ./run in it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--release", action="store_true")
    arguments = parser.parse_args()
    bundle(arguments.target, arguments.release)
