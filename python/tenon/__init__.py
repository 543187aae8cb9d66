"""Tenon's operators for PyTorch, on CUDA and the CPU."""

import sys

try:
    from tenon._native import __version__, build_info
except (ImportError, OSError):
    # `python -m tenon doctor` imports this package first, and is needed most where PyTorch does not load.
    if sys.argv[:1] != ["-m"] or sys.orig_argv[-len(sys.argv)] not in ("tenon", "-mtenon"):
        raise
else:
    from tenon import features
    from tenon._export import ExportError, export
    from tenon._provide import provide
    from tenon.deform import DeformConv2d, deform_conv2d
    from tenon.distance import Matches, Neighbors, cdist, knn, match
    from tenon.errors import Error, OutOfMemoryError, Status
    from tenon.index import Index, Within
    from tenon.network import Network
    from tenon.sample import sample_patches, sample_points
    from tenon.voxels import Voxels, voxelize

__all__ = [
    "DeformConv2d",
    "Error",
    "ExportError",
    "Index",
    "Matches",
    "Neighbors",
    "Network",
    "OutOfMemoryError",
    "Status",
    "Voxels",
    "Within",
    "__version__",
    "build_info",
    "cdist",
    "deform_conv2d",
    "export",
    "features",
    "knn",
    "match",
    "provide",
    "sample_patches",
    "sample_points",
    "voxelize",
]
