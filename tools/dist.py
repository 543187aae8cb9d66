"""Builds the release archive in dist/, and checks what it promises. Run it through `make dist`."""

import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import launches

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".deps/release/bin"
ARCHS = "61,75,80,86,87,89,90a,100,120,80-ptx"
CARGO_FOLDER = ROOT / "target/dist"
# With fewer packages their dependencies would have other features, and cargo would compile the kernels again.
WHOLE_WORKSPACE = ["--workspace", "--exclude", "tenon-build"]
NEWEST_GLIBC = (2, 28)
LARGEST_FILE = 20_000_000
# This linker has the old glibc, and adds its own folder as a search path.
LINKER = {"CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER": str(TOOLS / "x86_64-conda-linux-gnu-gcc")}
CARGO_SETTINGS = {
    "TENON_NVCC": str(TOOLS / "nvcc"),
    "TENON_CUDA_ARCHS": ARCHS,
    "CARGO_TARGET_DIR": str(CARGO_FOLDER),
    **LINKER,
}
# A fat binary's entries start with a kind, and have their header's size at 4, their own at 8 and flags at 40.
FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
LZ4 = 0x2000


def run(*command: object, **environment: str) -> str:
    return subprocess.check_output([str(word) for word in command], env=os.environ | environment, text=True)


def image_flags(content: bytes) -> Iterator[int]:
    for found in re.finditer(re.escape(FATBIN), content):
        at = found.end() + 8
        end = at + struct.unpack_from("<Q", content, found.end())[0]
        while at < end:
            header, size, flags = struct.unpack_from("<4xIQ24xQ", content, at)
            yield flags
            at += header + size


def faults(file: Path) -> list[str]:
    """The promises that a library or program breaks."""
    content, dynamic = file.read_bytes(), run("readelf", "-dV", file)
    glibc = max((int(major), int(minor)) for major, minor in re.findall(r"GLIBC_(\d+)\.(\d+)", dynamic))
    broken = {
        f"needs glibc {glibc[0]}.{glibc[1]}": glibc > NEWEST_GLIBC,
        f"has {len(content)} bytes": len(content) >= LARGEST_FILE,
        "has a search path": "PATH)" in dynamic,
        "has kernels that are not compressed with LZ4, which driver 525 reads": any(
            not flags & LZ4 for flags in image_flags(content)
        ),
    }
    return [f"{file.name} {fault}" for fault, found in broken.items() if found]


def slowed_kernels() -> list[str]:
    """The assembler's reports that it has serialised a kernel's products, which differ from one CUDA to the next."""
    logs = CARGO_FOLDER.glob("release/build/tenon-*/out/*.log")
    return [line for log in logs for line in log.read_text().splitlines() if "Performance Loss" in line]


def build(prefix: Path) -> None:
    folder = ROOT / "build/dist"
    settings = {
        "TENON_NVCC": TOOLS / "nvcc",
        "TENON_CUDA_ARCHS": ARCHS,
        "TENON_CARGO_TARGET_DIR": CARGO_FOLDER,
        "CMAKE_INSTALL_LIBDIR": "lib",
    }
    run("cmake", "-S", ROOT, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", folder, **LINKER)
    run("cmake", "--install", folder, "--prefix", prefix)
    files = [file for file in [*prefix.glob("lib/*.so.*"), *prefix.glob("bin/*")] if not file.is_symlink()]
    run(TOOLS / "patchelf", "--remove-rpath", *files)
    if found := [fault for file in files for fault in faults(file)] + slowed_kernels():
        raise SystemExit("\n".join(found))


def check_launches() -> None:
    cargo = "cargo", "build", "--release", "--locked", "--manifest-path", ROOT / "Cargo.toml"
    run(*cargo, *WHOLE_WORKSPACE, **CARGO_SETTINGS)
    for architecture in sorted(set(map(int, re.findall(r"\d+", ARCHS)))):
        kernels = launches.static_shared_bytes(CARGO_FOLDER / "release", architecture)
        image = 80 if architecture >= 100 else architecture
        print(launches.check(CARGO_FOLDER / "release", architecture, kernels, 200, image))


def try_out(archive: str, folder: Path) -> None:
    shutil.unpack_archive(archive, folder)
    prefix = next(folder.iterdir())
    print(run(prefix / "bin/tenon-doctor"))
    run(
        "cmake", "-S", ROOT / "examples-cpp", "-B", folder / "app", f"-DCMAKE_PREFIX_PATH={prefix}", "--log-level=ERROR"
    )
    run("cmake", "--build", folder / "app", "--target", "first_call")
    if not run(folder / "app/bin/first_call").startswith("2.5 on "):
        raise SystemExit("a program linked with the archive gives a wrong result")


def archive_name() -> str:
    version = re.findall(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0]
    return f"tenon-{version}-linux-x86_64"


def main() -> None:
    name = archive_name()
    with tempfile.TemporaryDirectory() as staging, tempfile.TemporaryDirectory() as elsewhere:
        build(Path(staging, name))
        check_launches()
        archive = shutil.make_archive(f"{staging}/{name}", "gztar", staging, name)
        shutil.rmtree(Path(staging, name))
        try_out(archive, Path(elsewhere))
        (ROOT / "dist").mkdir(exist_ok=True)
        print(shutil.copy(archive, ROOT / "dist"))


if __name__ == "__main__":
    main()
