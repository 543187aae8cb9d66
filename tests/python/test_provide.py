"""tenon.provide and `python -m tenon run`, each in a process of its own."""

import subprocess
import sys

import pytest

TRAINING = """
import sys
import spconv
import spconv.pytorch
import torch
from cumm import tensorview
from spconv.pytorch import functional, modules
from spconv.utils import Point2VoxelCPU3d

class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        points = torch.tensor([[0.5, 0.5, 0.5], [0.6, 0.5, 0.5], [1.5, 0.5, 0.5]]).numpy()
        counts = Point2VoxelCPU3d([1] * 3, [0, 0, 0, 2, 2, 2], 3, 9, 5).point_to_voxel(tensorview.from_numpy(points))[2]
        return Point2VoxelCPU3d.__module__, counts.numpy()

if __name__ == "__main__":
    assert float(spconv.__version__[2:]) >= 2.2 and modules.is_spconv_module(spconv.pytorch.SubMConv3d(1, 1, 3))
    spconv.constants.SPCONV_USE_DIRECT_TABLE = False
    ((module, counts),) = torch.utils.data.DataLoader(Scans(), None, num_workers=1, multiprocessing_context=sys.argv[2])
    print(module, counts.tolist(), functional.sparse_add.__module__, sys.argv[1])
    sys.exit(7)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_an_untouched_script_and_its_workers_get_tenon(tmp_path, workers):
    (tmp_path / "train.py").write_text(TRAINING)
    run = python("-m", "tenon", "run", tmp_path / "train.py", "--provide", workers)
    assert (run.returncode, run.stdout) == (7, "tenon.spconv.utils [2, 1] tenon.spconv.functional --provide\n"), (
        run.stderr
    )


def test_only_ocnns_layers_are_replaced_and_a_package_that_is_imported_is_refused():
    run = python(
        "-c",
        """
import sys, types, tenon
tenon.provide("ocnn")
import dwconv, ocnn
assert ocnn.nn.OctreeConv is tenon.ocnn.OctreeConv and dwconv.OctreeDWConv is tenon.ocnn.dwconv.OctreeDWConv
assert type(ocnn.modules.OctreeConvBnRelu(2, 2).conv) is tenon.ocnn.OctreeConv
from ocnn.nn.octree_conv import OctreeDeconv
assert OctreeDeconv is tenon.ocnn.OctreeDeconv
assert ocnn.octree.Octree.__module__ == "ocnn.octree.octree"
tenon.provide("ocnn")
sys.modules["spconv"] = types.ModuleType("spconv")
tenon.provide("spconv")
""",
    )
    assert "ImportError: spconv is already imported; call tenon.provide before" in run.stderr


def test_mmcvs_modules_are_replaced_and_its_other_operators_name_what_they_need(tmp_path):
    files = {
        "mmcv/__init__.py": "",
        "mmcv/ops/__init__.py": "from .deform_conv import DeformConv2d\nfrom .sparse_conv import SubMConv3d\n"
        "from .._ext import nms",
        "mmengine/registry.py": "class MODELS:\n module_dict = {}\n"
        " def register_module(name, module): MODELS.module_dict[name] = module",
        "train.py": "import mmcv.ops as ops\nfrom mmengine.registry import MODELS\n"
        "print(*(x.__module__ for x in (ops.DeformConv2d, ops.SubMConv3d, MODELS.module_dict['DCNv2'])))\nops.nms()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    run = python("-m", "tenon", "run", "--provide", "mmcv", tmp_path / "train.py")
    assert run.stdout.split() == ["tenon.mmcv.deform", "tenon.mmcv.sparse", "tenon.mmcv.deform"], run.stderr
    assert "nms needs mmcv's compiled operators" in run.stderr
