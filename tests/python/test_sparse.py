"""tenon.spconv and tenon.voxelize against spconv, which is right only on one CPU thread."""

import numpy as np
import pytest
import spconv.pytorch as peer
import tenon
import tenon.spconv as own
import torch
from closeness import TOLERANCES, assert_close
from encoders import by_coordinate, on_the_cpu
from spconv.pytorch.utils import PointToVoxel

pytestmark = pytest.mark.usefixtures("one_thread")


def scene(package, device="cpu", shape=(9, 10, 11), channels=6, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    indices = (torch.rand(2, *shape, generator=generator) < 0.15).nonzero().int()
    indices = indices[torch.randperm(len(indices), generator=generator)]
    features = torch.randn(len(indices), channels, generator=generator).bfloat16().to(device, dtype)
    return package.SparseConvTensor(features, indices.to(device), list(shape), 2)


MODELS = {
    "submanifold": lambda s: [s.SubMConv3d(6, 7, (3, 5, 3), stride=2, padding=4, dilation=(2, 1, 1))],
    "regular": lambda s: [s.SparseConv3d(6, 7, (3, 2, 3), (2, 1, 3), (1, 0, 1), (1, 2, 2))],
    "1x1": lambda s: [
        s.SubMConv3d(6, 7, 3, indice_key="k"),
        s.SubMConv3d(7, 5, 1, indice_key="k"),
        s.SparseConv3d(5, 5, 1),
    ],
    "1x1 with stride": lambda s: [s.SparseConv3d(6, 7, 1, 2)],
    "transposed": lambda s: [s.SparseConvTranspose3d(6, 7, 3, 2, 1, (1, 2, 1))],
    "inverse": lambda s: [
        s.SparseConv3d(6, 7, 2, 2, indice_key="k"),
        torch.nn.ReLU(),
        s.SparseInverseConv3d(7, 4, 2, "k"),
    ],
    "inverse of transposed": lambda s: [
        s.SparseConvTranspose3d(6, 7, 3, 2, 1, indice_key="k"),
        s.SparseInverseConv3d(7, 4, 3, "k"),
    ],
    "tables": lambda s: [
        s.ConcatTable().add(s.SubMConv3d(6, 6, 3)).add(same := s.SubMConv3d(6, 6, 1)).add(same),
        s.JoinTable(),
        s.ConcatTable().add(s.SubMConv3d(18, 18, 3)).add(s.SparseReLU()),
        s.AddTable(),
    ],
    "recorded counts": lambda s: [
        s.SparseMaxPool3d(2, record_voxel_count=True),
        s.SparseConv3d(6, 3, 2, record_voxel_count=True),
    ],
    "max pool": lambda s: [s.SparseMaxPool3d(3, 2, 1)],
    "unpool": lambda s: [s.SparseMaxPool3d(2, indice_key="k"), s.SparseInverseConv3d(6, 4, 2, "k")],
    "1-D": lambda s: [s.SubMConv1d(6, 7, 5), s.SparseConv1d(7, 3, 3, 2)],
    "2-D": lambda s: [s.SubMConv2d(6, 7, 3), s.SparseMaxPool2d(2)],
    "4-D": lambda s: [s.SubMConv4d(6, 7, 3), s.SparseConv4d(7, 3, 2, 2)],
}
SHAPES = {"1-D": (200,), "2-D": (20, 21), "4-D": (4, 5, 6, 5)}


@pytest.mark.parametrize("name", MODELS)
def test_a_spconv_checkpoint_gives_spconvs_results(device, name):
    theirs, ours = (package.SparseSequential(*MODELS[name](package)) for package in (peer, own))
    on_the_cpu(theirs)
    ours.load_state_dict(theirs.state_dict())
    shape = SHAPES.get(name, (9, 10, 11))
    with torch.no_grad():
        expected, got = theirs(scene(peer, shape=shape)), ours.to(device)(scene(own, device, shape))
    assert got.spatial_shape == list(expected.spatial_shape)
    assert torch.equal(by_coordinate(got)[0], by_coordinate(expected)[0])
    assert_close(by_coordinate(got)[1], by_coordinate(expected)[1])
    assert_close(own.ToDense()(got), expected.dense())
    assert_close(got.dense(channels_first=False), expected.dense(channels_first=False))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_one_tap_layer_is_a_matrix_product(device, dtype, bias, training):
    layer, x = own.SubMConv3d(6, 6, 1, bias=bias).to(device, dtype), scene(own, device, dtype=dtype)
    with torch.set_grad_enabled(training):
        got = layer(x, add_input=x)
    features = x.features.double()
    expected = features @ layer.weight.double().view(6, 6) + features + (layer.bias.double() if bias else 0)
    assert got.indices is x.indices and got.features.dtype == dtype
    assert_close(got.features, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_matches_a_dense_convolution(device, dtype, groups):
    x, layer = (
        scene(own, device, dtype=dtype),
        own.SparseConv3d(6, 6, 3, 2, 1, groups=groups, bias=False).to(device, dtype),
    )
    expected = torch.conv3d(
        x.dense().cpu().double(), layer.weight.cpu().double().movedim(-1, 1), None, 2, 1, groups=groups
    )
    assert_close(layer(x).dense(), expected)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_spconv_1_checkpoint_loads(kernel):
    x, layer, weight = scene(own), own.SubMConv3d(6, 7, kernel, bias=False), torch.randn(kernel, kernel, kernel, 6, 7)
    layer.load_state_dict({"weight": weight})
    expected = torch.conv3d(x.dense(), weight.permute(4, 3, 0, 1, 2), padding=kernel // 2) * x.dense().any(
        1, keepdim=True
    )
    assert_close(layer(x).dense(), expected)


def test_average_and_global_pooling(device):
    x = scene(own, device)
    dense = x.dense().cpu().double()
    active = torch.nn.functional.avg_pool3d(dense.any(1, keepdim=True).double(), 2)
    assert_close(own.SparseAvgPool3d(2)(x).dense(), torch.nn.functional.avg_pool3d(dense, 2) / active.clamp(min=1e-9))
    samples = [x.features[x.indices[:, 0] == sample] - 10 for sample in range(2)]
    lowered = x.replace_feature(x.features - 10)
    assert_close(own.SparseGlobalAvgPool()(lowered), torch.stack([rows.mean(0) for rows in samples]))
    assert torch.equal(own.SparseGlobalMaxPool()(lowered), torch.stack([rows.amax(0) for rows in samples]))


def test_from_dense_matches_spconv(device):
    dense = scene(own).dense(channels_first=False)
    got, expected = own.SparseConvTensor.from_dense(dense.to(device)), peer.SparseConvTensor.from_dense(dense)
    assert torch.equal(got.indices.cpu(), expected.indices) and torch.equal(got.features.cpu(), expected.features)


def test_column_major_indices_and_sliced_features_change_nothing(device):
    x, layer = scene(own, device, channels=16), own.SparseConv3d(16, 8, 3, 2).to(device)
    wide = torch.nn.functional.pad(x.features, (1, 15), value=float("nan"))
    odd = own.SparseConvTensor(wide[:, 1:17], x.indices.T.contiguous().T, x.spatial_shape, 2)
    assert torch.equal(layer(odd).indices, layer(x).indices) and torch.equal(layer(odd).features, layer(x).features)


def test_no_rows_in_gives_no_rows_out(device):
    model = own.SparseSequential(own.SubMConv3d(6, 4, 3), torch.nn.BatchNorm1d(4), own.SparseConv3d(4, 5, 3, 2)).to(
        device
    )
    y = model(scene(own, device).select_by_index(slice(0)))
    assert y.features.shape == (0, 5) and y.indices.shape == (0, 4) and not y.dense().any()


@pytest.mark.parametrize("inference", [False, True])
def test_maps_follow_a_change_of_the_indices(device, inference):
    with torch.inference_mode(inference):
        x, layer = scene(own, device), own.SubMConv3d(6, 4, 3, indice_key="k").to(device)
        for y in (x, own.SparseMaxPool3d(2)(x)):
            before = layer(y).features
            y.indices.copy_(y.indices.flip(0))
            y.features = y.features.flip(0)
            assert_close(layer(y).features.flip(0), before)


def test_maps_made_in_inference_mode_serve_training(device):
    x, layer = scene(own, device), own.SubMConv3d(6, 4, 3).to(device)
    with torch.inference_mode():
        layer(x)
    got, expected = (torch.autograd.grad(layer(y).features.sum(), layer.weight)[0] for y in (x, scene(own, device)))
    assert torch.equal(got, expected)


def test_a_residual_and_modules_on_features(device):
    x, layer, norm = scene(own, device), own.SubMConv3d(6, 6, 3).to(device), own.SparseBatchNorm(6).to(device)
    assert_close(layer(x, add_input=x).features, layer(x).features + x.features)
    assert torch.equal(norm(x).features, norm(x.features))
    assert [own.modules.is_spconv_module(module) for module in (layer, norm, torch.nn.ReLU())] == [True, True, False]


def test_output_padding_matches_a_dense_transposed_convolution(device):
    x = scene(own, device)
    layer = own.SparseConvolution(3, 6, 4, 3, 2, 1, bias=False, output_padding=1, transposed=True).to(device)
    weight = layer.weight.cpu().double().movedim(-1, 0)
    assert_close(layer(x).dense(), torch.conv_transpose3d(x.dense().cpu().double(), weight, None, 2, 1, 1))


def test_an_unbounded_grid_takes_negative_indices(device):
    x, layer = scene(own, device), own.SubMConv3d(6, 4, 3).to(device)
    shifted = x.indices - torch.tensor([0, 5, 100_000, 3], dtype=torch.int32, device=device)
    assert torch.equal(layer(own.SparseConvTensor(x.features, shifted, None, 2)).features, layer(x).features)


def test_misuse_is_named(device):
    x = scene(own, device)
    keyed = own.SubMConv3d(6, 6, 3, indice_key="k").to(device)(x)
    with pytest.raises(ValueError, match=r"indice_key 'k' belongs to a kernel of \[3, 3, 3\], not \[5, 5, 5\]"):
        own.SubMConv3d(6, 6, 5, indice_key="k").to(device)(keyed)
    with pytest.raises(ValueError, match="needs an earlier regular layer"):
        own.SparseInverseConv3d(6, 6, 3, "other").to(device)(keyed)
    twice_down = own.SparseSequential(*(own.SparseMaxPool3d(2, indice_key=key) for key in "ab"))(x)
    with pytest.raises(ValueError, match=r"sites in \[2, 2, 2\], but the layer with indice_key 'a' gave"):
        own.SparseInverseConv3d(6, 6, 2, "a").to(device)(twice_down)
    with pytest.raises(ValueError, match="must have the same sites"):
        own.AddTable()([x, x.select_by_index([0])])
    with pytest.raises(ValueError, match="the features have 6 channels; this layer takes 3"):
        own.SubMConv3d(3, 6, 3).to(device)(x)
    x.spatial_shape = [9, 10, 5]
    with pytest.raises(RuntimeError, match=r"outside spatial_shape \[9, 10, 5\]"):
        own.SubMConv3d(6, 6, 3).to(device)(x)


@pytest.mark.parametrize("source", ["random", "real"])
@pytest.mark.parametrize("max_voxels", [40_000, 900])
def test_point_to_voxel_matches_spconv(device, data, source, max_voxels):
    points = torch.randn(30_000, 4) * torch.tensor([2, 2, 0.3, 1])
    if source == "real":
        points = torch.from_numpy(np.fromfile(data("clouds/smallgicp_source.bin"), np.float32)).view(-1, 4)
    settings = [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 4, max_voxels, 5
    theirs, ours = PointToVoxel(*settings), own.utils.PointToVoxel(*settings, device)
    assert ours.grid_size == list(theirs.grid_size)
    for got, expected in zip(
        ours.generate_voxel_with_id(points.to(device)), theirs.generate_voxel_with_id(points), strict=True
    ):
        assert got.dtype == expected.dtype and torch.equal(got.cpu(), expected)


def test_unused_slots_take_the_mean_and_points_find_their_voxels(device):
    points = torch.tensor([[0.25, 0.25], [9, 9], [0.75, 0.5], [1.5, 0.5]], device=device, requires_grad=True)
    to_voxels = own.utils.PointToVoxel([1, 1], [0, 0, 2, 2], 2, 9, 3)
    voxels, _, counts, owners = to_voxels.generate_voxel_with_id(points, empty_mean=True)
    assert voxels[:, 2].tolist() == [[0.5, 0.375], [1.5, 0.5]] and not voxels.requires_grad
    assert own.utils.gather_features_by_pc_voxel_id(counts, owners, -7).tolist() == [2, -7, 2, 1]


def test_dynamic_voxelisation_matches_unique_and_scatter(device):
    points, offsets = torch.randn(5000, 4), torch.tensor([0, 2000, 5000])
    got = tenon.voxelize(points.to(device), [0.5] * 3, batch_offsets=offsets, reduction="max")
    cells = torch.cat([torch.arange(5000)[:, None] >= 2000, (points[:, :3] * 2).floor().flip(1)], 1).int()
    sites, voxels = cells.unique(dim=0, return_inverse=True)
    expected = torch.zeros(len(sites), 4).scatter_reduce(
        0, voxels[:, None].expand(-1, 4), points, "amax", include_self=False
    )
    assert torch.equal(got.coordinates.cpu(), sites) and torch.equal(got.point_voxels.cpu().long(), voxels)
    assert torch.equal(got.features.cpu(), expected)


def test_a_far_cloud_keeps_its_points(device):
    points = torch.rand(500, 3, dtype=torch.float64) * 5 + torch.tensor([500_000.0, 4_100_000, 50])
    got = tenon.voxelize(points.to(device), [0.1] * 3)
    assert torch.equal(got.coordinates[got.point_voxels.long(), 1:].cpu(), (points / 0.1).floor().int().flip(1))


@pytest.mark.parametrize(
    ("offsets", "message"), [([2, 4], r"batch_offsets\[0\] is 2"), ([0, 2**32 + 2], r"batch_offsets\[1\] is")]
)
def test_offsets_that_would_drop_points_are_refused(device, offsets, message):
    with pytest.raises(tenon.Error, match=message):
        tenon.voxelize(torch.rand(4, 3, device=device), [1] * 3, batch_offsets=torch.tensor(offsets))


@pytest.mark.parametrize("upper", [40, 40.05, 39.95])
def test_a_partial_last_cell_is_covered_but_point_to_voxel_keeps_spconvs_grid(device, upper):
    points = torch.tensor([[x, 0.5, 0.5] for x in (39.9, 39.94, 39.99, 40.04, 40.06, 40.1)])
    settings = [0.16, 1, 1], [-10, 0, 0, upper, 1, 1]
    got = tenon.voxelize(points.to(device), *settings)
    assert got.spatial_shape == [1, 1, 313] and torch.equal(got.point_voxels.cpu() >= 0, points[:, 0] < upper)
    ours, theirs = own.utils.PointToVoxel(*settings, 3, 9, 9), PointToVoxel(*settings, 3, 9, 9)
    assert ours.grid_size == list(theirs.grid_size)
    assert torch.equal(
        ours.generate_voxel_with_id(points.to(device))[3].cpu(), theirs.generate_voxel_with_id(points)[3]
    )


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_gives_the_same_result(device):
    model = own.SparseSequential(
        own.SubMConv3d(6, 8, 3), torch.nn.ReLU(), own.SparseConv3d(8, 4, 3, 2), own.ToDense()
    ).to(device)
    assert_close(torch.compile(model, backend="aot_eager")(scene(own, device)), model(scene(own, device)))


def test_autocast_runs_in_half(device):
    x, layer = scene(own, device), own.SubMConv3d(6, 8, 3).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = layer(x).features
    assert got.dtype == torch.bfloat16
    assert_close(got, layer(x).features)


def test_gpu_millions_of_rows_and_more_than_2_to_the_31_outputs(cuda):
    # Each of 3.9 million inputs feeds three outputs of its own.
    rows = torch.arange(3_900_000, device=cuda, dtype=torch.int32)
    indices = torch.stack([rows * 0, rows // 2000, rows % 2000], 1)
    x = own.SparseConvTensor(torch.randn(len(rows), 64, device=cuda).half(), indices, [2000, 2000], 1)
    layer = own.SparseConvTranspose2d(64, 192, (1, 3), (1, 3), bias=False).to(cuda).half()
    x.features.requires_grad_()
    y = layer(x).features
    assert y.numel() > 2**31
    for part in (slice(0, 500), slice(-500, None)):
        expected = torch.einsum("rc,okc->rko", x.features[part].double(), layer.weight[:, 0].double())
        assert_close(y.view(-1, 3, 192)[part], expected)
    incoming = torch.zeros_like(y)
    incoming[:1500], incoming[-1500:] = torch.randn(2, 1500, 192, device=cuda).half()
    features_gradient, weight_gradient = torch.autograd.grad(y, (x.features, layer.weight), incoming)
    used, inputs = (torch.cat([rows[:500], rows[-500:]]).double() for rows in (incoming.view(-1, 3, 192), x.features))
    assert_close(features_gradient[-500:], torch.einsum("rko,okc->rc", used[500:], layer.weight[:, 0].double()))
    assert_close(weight_gradient[:, 0], torch.einsum("rko,rc->okc", used, inputs))
