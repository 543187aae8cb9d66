"""Tenon's operators for PyTorch, on CUDA and the CPU."""

from tenon._native import __version__, build_info
from tenon.deform import DeformConv2d, deform_conv2d
from tenon.voxels import Voxels, voxelize

__all__ = ["DeformConv2d", "Voxels", "__version__", "build_info", "deform_conv2d", "voxelize"]
