"""Writing and reading network files."""

from pathlib import Path

import onnx
import pytest
import tenon
import tenon.spconv as own
import torch
from networks import Everything, random_sites, trained
from onnx import helper, numpy_helper
from tenon.spconv.utils import PointToVoxel
from torch import nn

STORED = Path(__file__).parents[1] / "formats/network-v1.onnx"


class Around(nn.Module):
    """A convolution, and then `step` on its result inside a module named `after`."""

    def __init__(self, step, sites=lambda indices: indices):
        super().__init__()
        self.conv, self.after, self.sites = own.SubMConv3d(3, 4, 3), nn.Identity(), sites
        self.after.forward = step

    def forward(self, features, indices):
        return self.after(self.conv(own.SparseConvTensor(features, self.sites(indices), [8, 8, 8], 2)))


def through_a_view(x):
    x.features.detach().relu_()
    return x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Around(lambda x: x.features * 2), "'mul', in module 'after'"),
        (Around(lambda x: x.features[x.indices[:, 1] < 99]), "'getitem', in module 'after'"),
        (Around(lambda x: x if x.features.tolist() else None), "'tolist', in module 'after'"),
        (Around(lambda x: x.features + x.indices.float()), "add with an operand that does not come from the features"),
        (Around(lambda x: x.features + 1), "add with an operand"),
        (Around(lambda x: x.dense().flatten()), "flatten .* does not keep the batch"),
        (Around(lambda x: x.dense().transpose(0, 1)), "moves the batch axis"),
        (Around(lambda x: x.dense().relu()), "Relu on a dense tensor"),
        (Around(lambda x: torch.cat([x.features] * 2)), "cat along the rows"),
        (Around(lambda x: nn.functional.dropout(x.features)), r"call \.eval\(\)"),
        (Around(lambda x: x, lambda indices: indices.clamp(min=0).int()), "indices from 'clamp'.* in module 'conv'"),
        (Around(lambda x: own.SparseConvTensor(x.features, x.indices, [9, 9, 9], 2).dense()), "spatial_shape"),
        (Around(lambda x: (x, x.indices)), "the output 'output_1' with an operand"),
        (Around(through_a_view), "differs from the module's"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(model, message, tmp_path):
    (tmp_path / "net.onnx").write_text("earlier")
    with pytest.raises(tenon.ExportError, match=message):
        tenon.export(model, random_sites(30), tmp_path / "net.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert own.SparseConvolution.forward.__name__ == "forward" and not model.conv._forward_hooks


def test_a_norm_in_training_is_refused_before_its_statistics_change(tmp_path):
    model = own.SparseSequential(own.SubMConv3d(3, 4, 3), nn.BatchNorm1d(4))
    with pytest.raises(tenon.ExportError, match=r"call \.eval\(\).* in module '1'"):
        tenon.export(model, own.SparseConvTensor(*random_sites(30), [8, 8, 8], 2), tmp_path / "net.onnx")
    assert not model[1].running_mean.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_sparse_example_on_an_unbounded_plane_keeps_its_type(device, dtype, tmp_path):
    model = trained(own.SparseSequential(own.SparseConv2d(3, 4, 3, 2), nn.BatchNorm1d(4), nn.ReLU6())).to(device, dtype)
    features, indices = random_sites(30, (8, 8))
    x = own.SparseConvTensor(features.to(device, dtype), (indices - torch.tensor([0, 4, 4]).int()).to(device), None, 2)
    tenon.export(model, x, tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx")
    y = tenon.Network(tmp_path / "net.onnx", device)(x)
    assert y.features.dtype == (torch.float32 if dtype == torch.float64 else dtype) and y.spatial_shape == []
    assert torch.equal(y.indices, model(x).indices)


def test_a_dict_in_and_out_with_spconvs_voxeliser(tmp_path):
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = own.SubMConv3d(3, 4, 3)

        def forward(self, batch):
            x = own.SparseConvTensor(batch["features"], batch["coords"].int(), [9, 8, 8], batch["batch_size"])
            batch.update(encoded=self.conv(x), stride=1)
            return batch

    model, points, voxeliser = Stage(), torch.randn(500, 3), PointToVoxel([0.5] * 3, [-2] * 3 + [2.1] * 3, 3, 100, 2)
    features, indices = random_sites(30)
    tenon.export(
        model, {"features": features, "coords": indices.float(), "batch_size": 2}, tmp_path / "a.onnx", voxels=voxeliser
    )
    network, (kept, cells, counts) = tenon.Network(tmp_path / "a.onnx"), voxeliser(points)
    expected = model(
        {"features": kept.sum(1) / counts[:, None], "coords": nn.functional.pad(cells, (1, 0)), "batch_size": 1}
    )
    assert network.output_names == ["encoded"]
    torch.testing.assert_close(network(points).features, expected["encoded"].features)


def test_a_voxeliser_must_fit_the_grid(tmp_path):
    voxels = {"voxel_size": [1] * 3, "point_range": [0] * 3 + [9, 8, 8]}
    with pytest.raises(tenon.ExportError, match="do not fit the module's grid"):
        tenon.export(Everything(own).eval(), (*random_sites(30), 2), tmp_path / "a.onnx", voxels=voxels)


def nvidia_file(model, shape, tail, **marks):
    """As NVIDIA's exporters write two layers, a residual, a strided layer and a dense map."""
    nodes, constants = [], []
    for index, (layer, input, activation) in enumerate(zip(model, "014", ["ReLU", "None", "ReLU"], strict=True)):
        names = [f"spconv{index}.{part}" for part in ("weight", "bias")]
        constants += [
            numpy_helper.from_array(it.detach().half().numpy(), name)
            for it, name in zip(layer.parameters(), names, strict=True)
        ]
        sizes = {
            name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation", "subm", "groups")
        }
        settings = {**sizes, **marks, "input_spatial_shape": shape, "activation": activation, "rulebook": f"key{index}"}
        nodes.append(helper.make_node("SparseConvolution", [input, *names], ["125"[index]], f"conv{index}", **settings))
    nodes[2:2] = [
        helper.make_node("QuantAdd" if marks else "Add", "21", "3", "add0"),
        helper.make_node("Relu", "3", "4", "relu0"),
    ]
    nodes.append(
        helper.make_node("ScatterDense", "5", "6", "scatter0", output_shape=[1, 8, *(size // 2 for size in shape)])
    )
    nodes += [
        helper.make_node("Transpose", "6", "7", "transpose0", dims=tail),
        helper.make_node("Reshape", "7", "8", "reshape0", dims=[1, 16, 3, 4]),
    ]
    declared = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, [17, 3])] for name in "08"]
    return helper.make_model(
        helper.make_graph(nodes, "scn", *declared, constants), opset_imports=[helper.make_opsetid("ai.onnx", 11)]
    )


@pytest.mark.parametrize(
    ("shape", "tail"), [([6, 8, 4], [0, 1, 4, 2, 3]), ([4, 8, 6], [0, 1, 2, 4, 3])], ids=["xyz", "zyx"]
)
def test_nvidias_files_run_at_any_batch_size(device, shape, tail):
    model = (
        nn.ModuleList([own.SubMConv3d(3, 4, 3), own.SubMConv3d(4, 4, 3), own.SparseConv3d(4, 8, 3, 2, 1)])
        .half()
        .float()
    )
    features, indices = random_sites(90, shape, 3)
    x = model[0](own.SparseConvTensor(features, indices, shape, 3))
    x = x.replace_feature(x.features.relu())
    x = model[2](x.replace_feature((model[1](x).features + x.features).relu()))
    expected = x.dense().relu().permute(tail).reshape(3, 16, 3, 4)
    network = tenon.Network(nvidia_file(model, shape, tail).SerializeToString(), device, torch.float32)
    torch.testing.assert_close(network(features.to(device), indices.to(device)).cpu(), expected)
    with pytest.warns(UserWarning, match="3 layers are marked int8"):
        network = tenon.Network(nvidia_file(model, shape, tail, precision="int8").SerializeToString(), device)
    assert network(features.to(device), indices.to(device)).dtype == torch.float16


def named(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def weight_of(model):
    return next(it for it in model.graph.initializer if it.name == named(model, "SparseConv").input[1])


def attribute(model, name):
    return next(it for it in named(model, "SparseConv").attribute if it.name == name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: setattr(m.opset_import[1], "version", 2), "version 2 of Tenon's format"),
        (lambda m: named(m, "SparseConv").input.__setitem__(0, "scores"), "node 'stem.1/SparseConv'.*cycle"),
        (lambda m: weight_of(m).dims.__setitem__(0, 2**40), r"node 'stem.1/SparseConv'.* has shape \[1099511627776"),
        (lambda m: weight_of(m).dims.reverse(), "node 'stem.1/SparseConv'.*its weight has shape"),
        (lambda m: setattr(weight_of(m), "data_location", 1), "must be a constant that is stored in the file"),
        (lambda m: attribute(m, "dilation").ints.__setitem__(1, 2**62), "node 'stem.1/SparseConv'"),
        (lambda m: setattr(named(m, "Tanh"), "op_type", "Loop"), r"\(Loop\): Tenon does not run this operator"),
        (lambda m: named(m, "Add").input.__setitem__(0, "input"), "sites or channels differ"),
        (lambda m: m.graph.node.extend([onnx.NodeProto()] * 300_000), "over 262144 fields"),
        (lambda m: (m.opset_import.pop(), m.graph.node.pop(0)), "cut"),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, message):
    model = onnx.load(STORED)
    damage(model)
    with pytest.raises(tenon.Error, match=message):
        tenon.Network(model.SerializeToString())


def test_constants_may_be_listed_instead_of_raw():
    model, points = onnx.load(STORED), torch.randn(50, 3)
    for it in model.graph.initializer:
        it.CopyFrom(helper.make_tensor(it.name, it.data_type, it.dims, numpy_helper.to_array(it).flatten().tolist()))
    assert torch.equal(tenon.Network(model.SerializeToString())(points)[2], tenon.Network(STORED)(points)[2])


def test_a_foreign_file_is_named(tmp_path):
    plain = helper.make_model(helper.make_graph([helper.make_node("Conv", "xw", "y", "first")], "image", [], []))
    for content, message in [
        (plain.SerializeToString(), r"'first' \(Conv\)"),
        (b"", "no graph"),
        (b"PK\3\4", "not ONNX"),
    ]:
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(tenon.Error, match=f"a.onnx: .*{message}"):
            tenon.Network(tmp_path / "a.onnx")
