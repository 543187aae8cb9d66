"""What users built and stored with the last release, against today's install. Run through `make test`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_package import ROOT, run

RELEASE = "f7148dd"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its sources, with its libraries for the CPU installed in `prefix`."""
    folder = tmp_path_factory.mktemp("release")
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASE], capture_output=True).returncode != 0:
        pytest.skip("needs the history up to the last release")
    run("sh", "-c", f"git -C '{ROOT}' archive {RELEASE} | tar -x -C '{folder}'")
    options = "-DTENON_NVCC=none", f"-DTENON_CARGO_TARGET_DIR={ROOT}/target/last-release", "-DCMAKE_INSTALL_LIBDIR=lib"
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    return folder


def examples(release, prefix, name):
    settings = f"-DCMAKE_PREFIX_PATH={prefix};{ROOT}/.deps/images", f"-DTENON_TORCH_ROOT={Path(torch.__file__).parent}"
    run("cmake", "-S", release / "examples-cpp", "-B", release / name, *settings, "-DCMAKE_CXX_FLAGS=-O0")
    run("cmake", "--build", release / name, "-j", 2)
    return sorted((release / name / "bin").iterdir())


def results(program, prefix):
    """What a program prints on the CPU with one prefix's libraries, less its times, memory and build targets."""
    settings = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib"), "CUDA_VISIBLE_DEVICES": ""}
    loaded = subprocess.check_output(["ldd", program], env=settings, text=True)
    assert set(re.findall(r"=> (.*)/lib/libtenon_", loaded)) == {str(prefix)}
    printed = subprocess.check_output([program], env=settings, cwd=program.parent.parent, text=True)
    varying = r" *[-+]?[\d.]+ (ms|µs|us|s|MiB)\b|\((CUDA .*|CPU only)\)"
    return [re.sub(varying, "", line) for line in printed.splitlines() if "GPU" not in line]


def test_its_examples_and_their_binaries_print_the_same_results(release):
    then, now = release / "prefix", ROOT / "build/prefix"
    programs = list(zip(examples(release, then, "then"), examples(release, now, "now"), strict=True))
    assert len(programs) >= 6
    for old, rebuilt in programs:
        assert results(old, now) == results(old, then) == results(rebuilt, now) != [], old.name


STORE = """
import sys, torch, tenon, tenon.ocnn as octree, tenon.spconv as sparse
torch.set_grad_enabled(False)
indices = (torch.rand(2, 8, 8, 8) < 0.2).nonzero().int()
fine = [sparse.SubMConv3d(3, 3, 3, indice_key="a") for _ in range(2)]
down = sparse.SparseSequential(fine[0], sparse.SparseConv3d(3, 8, 2, 2, indice_key="b"))
up = sparse.SparseSequential(sparse.SparseInverseConv3d(8, 3, 2, "b"), fine[1], sparse.SparseMaxPool3d(2))
coarse = down(sparse.SparseConvTensor(torch.randn(len(indices), 3), indices, [8, 8, 8], 2))
tree, layer, deform = octree.Octree(4), octree.OctreeGroupConv(4, 4, group=2), tenon.DeformConv2d(2, 2, 1)
tree.build_octree(octree.Points(torch.rand(50, 3)))
data, image = torch.randn(int(tree.nnum[4]), 4), torch.randn(1, 2, 3, 3)
expected = up(coarse).dense(), layer(data, tree, 4), deform(image, image)
torch.save((up, up.state_dict(), coarse, tree, layer, data, deform, image, expected), sys.argv[1])
"""


def test_its_pickled_models_tensors_and_octrees_open(release, tmp_path):
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-build-isolation",
        "--no-deps",
        "--target",
        tmp_path / "site",
    )
    run(*pip, release, TENON_NVCC="none", CXXFLAGS="-O0", CARGO_TARGET_DIR=f"{ROOT}/target/last-release")
    run(sys.executable, "-c", STORE, tmp_path / "stored.pt", PYTHONPATH=f"{tmp_path}/site")
    up, state, coarse, tree, layer, data, deform, image, expected = torch.load(
        tmp_path / "stored.pt", weights_only=False
    )
    up.load_state_dict(state)
    torch.testing.assert_close((up(coarse).dense(), layer(data, tree, 4), deform(image, image)), expected)


@pytest.mark.parametrize("version", ["oldest", "current"])
def test_one_build_of_the_package_serves_every_pytorch(version):
    folder = ROOT / f".deps/libtorch-{version}"
    if not folder.exists():
        pytest.skip("needs micromamba, to fetch PyTorch")
    site = ROOT / "build/site"
    for library in site.glob("tenon/*.so*"):
        assert not re.search(r"NEEDED.*(torch|c10|python)", run("readelf", "-d", library))
    printed = run(folder / "bin/python", Path(__file__).with_name("any_pytorch.py"), PYTHONPATH=str(site))
    assert "passed" in printed.splitlines()
