"""Tenon under PyTorch's compiler, transforms, TorchScript, fx and ONNX exporters."""

import pytest
import tenon
import tenon.ocnn as octree
import tenon.spconv as sparse
import torch
from torch import Tensor, nn


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_breaks_its_graph_where_sizes_depend_on_the_data(device, dynamic):
    layers = sparse.SparseSequential(
        sparse.SubMConv3d(4, 6, 3, indice_key="a"),
        nn.ReLU(),
        sparse.SparseConv3d(6, 6, 3, 2, indice_key="b"),
        sparse.SparseInverseConv3d(6, 5, 3, "b"),
        sparse.SubMConv3d(5, 5, 1),
        sparse.SparseMaxPool3d(2),
    ).to(device)
    conv = octree.OctreeConv(4, 3, nempty=True).to(device)

    def model(points):
        voxels = tenon.voxelize(points * 2, [0.25] * 3, [0, 0, 0, 2, 2, 2])
        x = layers(sparse.SparseConvTensor(voxels.features.sin(), voxels.coordinates, voxels.spatial_shape, 1))
        tree = octree.Octree(3)
        tree.build_octree(octree.Points(points[:, :3].detach(), features=points.detach()))
        leaves = conv(tree.get_input_feature("F", True), tree, 3)
        near = tenon.knn(points.cos(), points, 3).distances
        return x.dense().square().sum() + sparse.SparseGlobalMaxPool()(x).sum() + near.sum() + leaves.sum()

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=dynamic)
    for count in (200, 301):
        points = torch.rand(count, 4, device=device, requires_grad=True)
        got, expected = (
            (y := f(points), torch.autograd.grad(y, (points, *layers.parameters(), conv.weights)))
            for f in (compiled, model)
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("p", [1, 2])
def test_cdist_under_vmap_and_jacrev(device, p):
    a, b = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(4, 3, 5), (2, 6, 3, 5)])

    def plain(x, y):
        return (x[..., None, :] - y[..., None, :, :]).norm(p, -1)

    for transform in [
        lambda f: torch.vmap(f, (1, 2))(a, b),
        lambda f: torch.vmap(f, (1, None), 1)(a, b),
        lambda f: torch.func.jacrev(f, (0, 1))(a[0], b[0]),
        lambda f: torch.vmap(torch.func.grad(lambda x, y: f(x, y).square().sum(), (0, 1)), (0, None))(a, b),
        lambda f: torch.autograd.grad(torch.vmap(f, (0, None))(x := a.clone().requires_grad_(), b).sum(), x),
    ]:
        torch.testing.assert_close(transform(lambda x, y: tenon.cdist(x, y, p)), transform(plain))


class Deforming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = tenon.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)
        self.weight, self.scale = nn.Parameter(torch.randn(6, 6, 1, 1)), nn.Parameter(torch.randn(6))

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        y = self.layer(x, offset, mask)
        return tenon.deform_conv2d(
            y, offset[:, :2], self.weight, padding=(0, 0), scale=self.scale, residual=y, activation="relu"
        )


def inputs(batch=2):
    return torch.randn(batch, 4, 7, 8), torch.randn(batch, 24, 4, 6), torch.rand(batch, 12, 4, 6)


@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_the_deformable_function_is_scripted_and_traced(convert):
    model, given = Deforming(), inputs()
    got, expected = (
        (y := f(*given), torch.autograd.grad(y.sum(), model.parameters())) for f in (convert(model), model)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_its_own_deform_conv(tmp_path, dynamo):
    pytest.importorskip("onnxscript")
    import onnx
    import onnxruntime

    model, given, names = Deforming().eval(), inputs(), ["x", "offset", "mask"]
    torch.onnx.export(model, inputs(), tmp_path / "model.onnx", dynamo=dynamo, opset_version=19, input_names=names)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [node.domain for node in nodes if node.op_type == "DeformConv"] == ["", ""]
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {n: x.numpy() for n, x in zip(names, given, strict=True)}
    )
    torch.testing.assert_close(torch.from_numpy(got), model(*given), atol=1e-5, rtol=1e-4)
