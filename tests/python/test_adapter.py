"""The package beside the libtorch adapter, in processes of their own. tests/cpp/extension.cpp is the adapter's side."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tenon
import torch

SCHEMAS = "print(*sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith('tenon::')), sep='\\n')"


def python(*lines):
    extension = Path(shutil.which("process")).with_name("libtorch_extension.so")
    start = f"import ctypes, torch; extension = ctypes.CDLL({str(extension)!r})"
    done = subprocess.run([sys.executable, "-c", "\n".join([start, *lines])], text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_both_define_the_released_schemas():
    released = (Path(__file__).parent / "schemas.txt").read_text()
    assert python("import tenon", SCHEMAS) == released == python("extension.register_ops()", SCHEMAS)


@pytest.mark.parametrize(
    "steps", [("import tenon", "extension.register_ops()"), ("extension.register_ops()", "import tenon")]
)
def test_an_extension_registers_before_or_after_the_import(steps):
    inputs = "x = torch.tensor([[3.0, 4]], requires_grad=True), torch.zeros(1, 2)"
    shape = "shape = tenon.cdist(*(t.to('meta') for t in x)).shape"
    calls = "print([f(*x).item() for f in (tenon.cdist, torch.ops.tenon.cdist)], shape)"
    assert python(*steps, inputs, shape, calls) == "[5.0, 5.0] torch.Size([1, 1])\n"


@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda layer: torch.jit.trace(layer, (torch.ones(1, 4, 5, 6), torch.zeros(1, 18, 5, 6)))]
)
def test_a_scripted_module_runs_on_the_adapter_alone(tmp_path, make):
    layer = tenon.DeformConv2d(4, 6, 3, padding=1)
    make(layer).save(tmp_path / "layer.pt")
    printed = python(
        "extension.register_ops(); extension.run_script.restype = ctypes.c_double",
        f"print(extension.run_script({bytes(tmp_path / 'layer.pt')!r}))",
    )
    assert float(printed) == pytest.approx(
        layer(torch.ones(1, 4, 5, 6), torch.ones(1, 18, 5, 6)).sum().item(), rel=1e-5
    )


def test_torchvision_can_be_imported_after_its_operator_is_served():
    printed = python(
        "extension.register_torchvision_ops(); import torchvision",
        "x = torch.ones(1, 1, 2, 2), torch.full((1, 2, 2, 2), 0.5), torch.ones(1, 1, 1, 1, requires_grad=True)",
        "for f in (torchvision.ops.deform_conv2d, torch.jit.script(torchvision.ops.deform_conv2d)): "
        "print(f(*x).sum().item())",
    )
    assert printed == "2.25\n2.25\n"


@pytest.mark.parametrize("operator", ["octree", "sparse"])
def test_the_operators_that_make_sites_agree(operator):
    calls = {
        "octree": "t = ops.octree_build(p, None, 1, 4); n = t[1].tolist();"
        "r = t, ops.octree_level(t[0][4, :n[4]], t[0][3, :n[3]], 1, 4, 2, False)",
        "sparse": "v = ops.voxelize(p, None, [0.2] * 3, [-1.] * 3, [1.] * 3, 2, 0, 'mean');"
        "w = [2, *[3] * 3, *[2] * 3, *[1] * 6, *[0] * 3];"
        "s = ops.sparse_find_sites(v[1], 1, v[5], w); m = ops.sparse_map(v[1], 1, v[5], w, *s, True);"
        "d = ops.sparse_from_dense(ops.sparse_to_dense(v[0], v[1], 1, v[5], False));"
        "r = v, s, ops.sparse_neighbors(*m, 27), d",
    }
    lines = (
        "torch.manual_seed(0); ops, p = torch.ops.tenon, torch.rand(40, 3) * 2 - 1",
        calls[operator],
        "torch.set_printoptions(threshold=10**6); print(r)",
    )
    assert python("import tenon", *lines) == python("extension.register_ops()", *lines)


def test_the_adapters_knn_has_the_same_gradient():
    lines = (
        "torch.manual_seed(0); a, b = (torch.randn(s, requires_grad=True) for s in [(2, 1, 4, 3), (3, 5, 3)])",
        "distances = torch.ops.tenon.knn(a, b, 6)[0]",
        "print([x.tolist() for x in torch.autograd.grad(distances, (a, b), torch.randn(2, 3, 4, 6))])",
    )
    assert python("extension.register_ops()", *lines) == python("import tenon", *lines)
