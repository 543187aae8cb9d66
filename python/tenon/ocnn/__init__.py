"""ocnn's octree layers, for ocnn's ``Octree`` or Tenon's: ``from tenon.ocnn import OctreeConv``."""

from tenon.ocnn import dwconv
from tenon.ocnn._convert import convert
from tenon.ocnn.conv import OctreeConv, OctreeDeconv, OctreeDWConv, OctreeGroupConv
from tenon.ocnn.octree import Octree, Points, init_octree, merge_octrees
from tenon.ocnn.pool import (
    OctreeAvgPool,
    OctreeGlobalPool,
    OctreeInterp,
    OctreeMaxPool,
    OctreeMaxUnpool,
    OctreeUpsample,
    octree_depad,
    octree_pad,
)

__all__ = [
    "Octree",
    "OctreeAvgPool",
    "OctreeConv",
    "OctreeDWConv",
    "OctreeDeconv",
    "OctreeGlobalPool",
    "OctreeGroupConv",
    "OctreeInterp",
    "OctreeMaxPool",
    "OctreeMaxUnpool",
    "OctreeUpsample",
    "Points",
    "convert",
    "dwconv",
    "init_octree",
    "merge_octrees",
    "octree_depad",
    "octree_pad",
]
