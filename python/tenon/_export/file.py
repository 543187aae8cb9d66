"""A recording as ONNX, in the format that docs/network.md describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from tenon._export.recording import INPUT, ExportError, Node, Recording
from tenon._native import __version__
from tenon.spconv.utils import PointToVoxel
from tenon.voxels import voxelize

DOMAIN, FORMAT_VERSION = "tenon", 1
# The first that has Gelu, and the IR that goes with it.
_OPSET, _IR_VERSION = 20, 9
_TYPES: dict[torch.dtype, int] = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float64: TensorProto.DOUBLE,
    torch.int64: TensorProto.INT64,
}

Voxels = Mapping[str, Any] | PointToVoxel


def serialise(recording: Recording, voxels: Voxels | None) -> bytes:
    start, features = recording.start(), recording.features
    element, channels = _TYPES[features.dtype if features.element_size() == 2 else torch.float32], features.shape[1]
    grid = {"spatial_shape": start.spatial_shape} if start.spatial_shape else {}
    if voxels is None:
        first = Node(INPUT, "tenon.SparseTensor", ["features", "indices"], grid)
        inputs = [
            _declared("features", element, ["rows", channels]),
            _declared("indices", TensorProto.INT32, ["rows", start.indices.shape[1]]),
        ]
    else:
        constants, settings = _voxelizer(voxels, recording)
        first = Node(INPUT, "tenon.Voxelize", ["points", *constants], {**settings, **grid, "to": element})
        inputs = [_declared("points", TensorProto.FLOAT, ["points", channels])]
    last = [Node(name, "Identity", [value], {}) for name, value, _ in recording.outputs]
    constants_made: list[TensorProto] = []
    nodes = [_node(node, constants_made) for node in (first, *recording.nodes, *last)]
    outputs = [_declared(name, element, shape) for name, _, shape in recording.outputs]
    model = helper.make_model(
        helper.make_graph(nodes, "network", inputs, outputs, constants_made),
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(DOMAIN, FORMAT_VERSION)],
        ir_version=_IR_VERSION,
        producer_name="tenon",
        producer_version=__version__,
    )
    return bytes(model.SerializeToString())


def _declared(name: str, element: int, shape: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element, shape)


def _node(node: Node, constants: list[TensorProto]) -> NodeProto:
    names = [it if isinstance(it, str) else f"{node.name}:{index}" for index, it in enumerate(node.inputs)]
    for name, tensor in zip(names, node.inputs, strict=True):
        if isinstance(tensor, Tensor):
            content = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            constants.append(
                TensorProto(name=name, data_type=_TYPES[tensor.dtype], dims=tensor.shape, raw_data=content)
            )
    while names[-1] == "":
        names.pop()
    domain, _, operator = node.operator.rpartition(".")
    return helper.make_node(operator, names, [node.name], node.name, domain=domain, **node.attributes)


def _voxelizer(voxels: Voxels, recording: Recording) -> tuple[list[str | Tensor], dict[str, Any]]:
    """Its constants and its attributes."""
    settings: dict[str, Any] = {"max_points": 0, "max_voxels": 0, "reduction": "mean"}
    bounds: Sequence[float] | None
    if isinstance(voxels, PointToVoxel):
        size, bounds = (
            voxels.vsize[::-1],
            voxels.coors_range[: voxels.ndim][::-1] + voxels.coors_range[voxels.ndim :][::-1],
        )
        settings |= {"max_points": voxels.max_num_points_per_voxel, "max_voxels": voxels.max_num_voxels}
        shape, settings["grid_size"] = voxels.grid_size, voxels.grid_size[::-1]
    else:
        if unknown := set(voxels) - {"voxel_size", "point_range", *settings}:
            raise ExportError(f"voxels has {sorted(unknown)}; it takes voxel_size, point_range, {', '.join(settings)}")
        shape = voxelize(torch.zeros(0, recording.features.shape[1]), **voxels).spatial_shape
        size, bounds = voxels["voxel_size"], voxels.get("point_range")
        settings |= {name: voxels[name] for name in settings if name in voxels}
    grid, dimensions = recording.start().spatial_shape, recording.start().indices.shape[1] - 1
    if len(size) != dimensions or (grid and not (shape and all(a <= b for a, b in zip(shape, grid, strict=True)))):
        raise ExportError(
            f"voxels gives {len(size)} axes of {shape or 'any size'}, as (z, y, x), "
            f"which do not fit the module's grid of {grid}"
        )
    values = [size] if bounds is None else [size, bounds]
    return [torch.tensor([float(it) for it in each], dtype=torch.float64) for each in values], settings
