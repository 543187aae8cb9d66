"""Installs each kind of package outside the checkout, and runs it. Run it through `make packages`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NETWORK = ROOT / "examples-cpp/network_file/heights.onnx"

USE = f"""
import sys, tenon, torch
assert tenon.__file__.startswith(sys.prefix)
image, offset = torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.full((1, 2, 2, 2), 0.5)
assert tenon.deform_conv2d(image, offset, torch.ones(1, 1, 1, 1))[0, 0, 0, 0] == 2.5
assert tenon.Network("{NETWORK}")(torch.rand(100, 4)).any()
assert tenon.match(torch.eye(3), torch.eye(3).flip(0)).matches.tolist() == [2, 1, 0]
"""


def run(*command: object, folder: Path, **environment: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TENON_NVCC")}
    # One target folder spares compiling the other crates for each package.
    settings = inherited | {"CARGO_TARGET_DIR": str(ROOT / "target/packages")} | environment
    return subprocess.check_output(list(map(str, command)), cwd=folder, env=settings, text=True)


def check_python(package: object, folder: Path) -> None:
    """PyTorch is borrowed from this Python, since it has gigabytes. The isolated build does not see it."""
    with tempfile.TemporaryDirectory(dir=folder) as environment:
        python = Path(environment, "bin/python")
        run(sys.executable, "-m", "venv", environment, folder=folder)
        (next(Path(environment).glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run(python, "-m", "pip", "install", "-q", "--no-cache-dir", package, folder=folder)
        run(python, "-c", USE, folder=folder)
        if "sm_" not in run(python, "-m", "tenon", "doctor", "--no-self-test", folder=folder):
            raise SystemExit(f"{package} was built without kernels")
    print(f"ok: {package}", flush=True)


def check_archive(archive: Path, folder: Path) -> None:
    shutil.unpack_archive(archive, folder / "moved")
    (prefix,) = (folder / "moved").iterdir()
    places = [place for place in os.environ["PATH"].split(os.pathsep) if not shutil.which("cargo", path=place)]
    path = os.pathsep.join(place for place in places if not shutil.which("nvcc", path=place))
    programs = {"first_call": "2.5 on ", "network_file": "ms a frame", "slam_threads": "frames equal"}
    options = f"-DCMAKE_PREFIX_PATH={prefix}", "--log-level=ERROR"
    run("cmake", "-S", ROOT / "examples-cpp", "-B", "app", *options, folder=folder, PATH=path)
    run("cmake", "--build", "app", "--target", *programs, folder=folder, PATH=path)
    for name, expected in programs.items():
        if expected not in (output := run(folder / "app/bin" / name, folder=folder, PATH=path)):
            raise SystemExit(f"{name}, linked with the archive, printed:\n{output}")
    print(f"ok: {archive}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", "-q", ROOT, "clone", folder=folder)
        run(sys.executable, "-m", "build", "--sdist", "--wheel", "-o", "built", "clone", folder=folder)
        for package in [*sorted((folder / "built").iterdir()), f"git+{ROOT.as_uri()}"]:
            check_python(package, folder)
        check_archive(max(ROOT.glob("dist/tenon-*-linux-*.tar.gz"), key=os.path.getmtime), folder)
        shutil.copytree(folder / "built", ROOT / "dist", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
