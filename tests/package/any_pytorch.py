"""Uses each thing that the package takes from PyTorch, with nothing else installed."""

import io
from pathlib import Path

import tenon
import tenon.ocnn
import tenon.spconv as sparse
import torch

x, offset, layer = torch.randn(1, 4, 5, 6), torch.zeros(1, 18, 5, 6), tenon.DeformConv2d(4, 6, 3, padding=1)
file = io.BytesIO()
torch.jit.save(torch.jit.script(layer), file)
expected = torch.conv2d(x, layer.weight, layer.bias, padding=1)
for each in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
    got = each(x, offset)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), layer.weight, retain_graph=True) for y in (got, expected))
    )
torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x, offset), expected)

points, conv = torch.rand(200, 3), sparse.SparseConv3d(3, 4, 3, 2, 1, bias=False)
voxels = tenon.voxelize(points, [0.125] * 3, [0, 0, 0, 1, 1, 1])
cloud = sparse.SparseConvTensor(voxels.features, voxels.coordinates, voxels.spatial_shape, 1)
got, expected = conv(cloud).dense(), torch.conv3d(cloud.dense(), conv.weight.movedim(-1, 1), None, 2, 1)
torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), conv.weight)) for y in (got, expected)))
with torch.autocast("cpu", torch.bfloat16):
    assert conv(cloud).features.dtype == torch.bfloat16

tree = tenon.ocnn.Octree(3)
tree.build_octree(tenon.ocnn.Points(points))
assert len(tree.key(3, True)) == len((points * 4).floor().unique(dim=0))
torch.testing.assert_close(tenon.cdist(points[:9], points[9:20]), torch.cdist(points[:9], points[9:20]))
network = tenon.Network(Path(__file__).parents[1] / "formats/network-v1.onnx")
assert network(points)[2].shape == (1, 16, 4, 4) and torch.equal(network(points)[0], network(points)[0])
print("passed")
