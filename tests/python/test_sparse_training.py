import socket

import pytest
import spconv.pytorch as peer
import tenon
import tenon.spconv as own
import torch
from closeness import TOLERANCES, assert_close
from encoders import on_the_cpu
from test_sparse import MODELS, SHAPES, scene
from torch import nn

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(autouse=True)
def spconv_without_a_stream(monkeypatch):
    monkeypatch.setattr(peer.ops, "get_current_stream", lambda: 0)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_spconv(device, name):
    theirs, ours = (package.SparseSequential(*MODELS[name](package)) for package in (peer, own))
    ours.load_state_dict(theirs.state_dict())
    gradients = []
    for model, package, on in ((ours.to(device), own, device), (on_the_cpu(theirs), peer, "cpu")):
        x = scene(package, on, SHAPES.get(name, (9, 10, 11)))
        inputs = [x.features.requires_grad_(), *model.parameters()]
        gradients.append(torch.autograd.grad(model(x).dense().sin().sum(), inputs))
    for got, expected in zip(*gradients, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_gradients_match_a_dense_convolution(device, dtype, groups):
    x, layer = (
        scene(own, device, dtype=dtype),
        own.SparseConv3d(6, 6, 3, 2, 1, groups=groups, bias=False).to(device, dtype),
    )
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in (x.dense(), layer.weight)]
    expected = torch.conv3d(wide[0], wide[1].movedim(-1, 1), None, 2, 1, groups=groups)
    incoming, inputs = torch.randn(expected.shape).to(dtype), (x.features.requires_grad_(), layer.weight)
    got = torch.autograd.grad(layer(x).dense(), inputs, incoming.to(device))
    of_dense, of_weight = torch.autograd.grad(expected, wide, incoming.double())
    assert_close(got[0], of_dense.movedim(1, -1)[tuple(x.indices.T.cpu())])
    assert_close(got[1], of_weight)


CHECKED = {
    "submanifold": lambda: [own.SubMConv2d(2, 3, 3)],
    "depthwise": lambda: [own.SubMConv2d(2, 2, 3, groups=2)],
    "transposed groups": lambda: [own.SparseConvTranspose2d(2, 4, 3, 2, groups=2)],
    "inverse": lambda: [own.SparseConv2d(2, 3, 3, 2, 1, indice_key="k"), own.SparseInverseConv2d(3, 2, 3, "k")],
    "max": lambda: [own.SparseMaxPool2d(3, 2, 1)],
    "mean": lambda: [own.SparseAvgPool2d(3, 2, 1)],
    "global max": lambda: [own.SparseGlobalMaxPool()],
    "global mean": lambda: [own.SparseGlobalAvgPool()],
    "dense": lambda: [own.ToDense()],
}


@pytest.mark.parametrize("name", CHECKED)
def test_gradcheck(device, name):
    x = scene(own, device, (7, 8), 2, torch.float64)
    model = own.SparseSequential(*CHECKED[name]()).to(x.features)

    def forward(features, *_):
        y = model(x.replace_feature(features))
        return y if torch.is_tensor(y) else y.features

    assert torch.autograd.gradcheck(forward, (torch.randn_like(x.features, requires_grad=True), *model.parameters()))


def test_gradcheck_from_dense(device):
    dense = torch.randn(2, 3, 4, 2, dtype=torch.float64, device=device, requires_grad=True)
    active = torch.rand(2, 3, 4, 1, device=device) < 0.4
    assert torch.autograd.gradcheck(lambda dense: own.SparseConvTensor.from_dense(dense * active).features, dense)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_gradcheck_dynamic_voxelisation(device, reduction):
    points = torch.randn(30, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda points: tenon.voxelize(points, [1, 1], [-1, -1, 2, 2], reduction=reduction).features, points
    )


def test_what_has_no_gradient_says_so(device):
    x, layer = scene(own, device), own.SubMConv3d(6, 4, 3).to(device)
    (gradient,) = torch.autograd.grad(layer(x).features.square().sum(), layer.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="the gradient of sparse convolution has no gradient"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="hard voxelisation has no gradient"):
        tenon.voxelize(x.features.requires_grad_(), [1, 1, 1], max_points=2).features.sum().backward()


def unet(s):
    return s.SparseSequential(
        s.SubMConv3d(6, 8, 3, bias=False),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        s.SparseConv3d(8, 12, 3, 2, 1, indice_key="down"),
        nn.ReLU(),
        s.SparseInverseConv3d(12, 6, 3, "down"),
    )


def test_twenty_steps_follow_spconvs_losses(device, twenty_losses):
    theirs, ours = on_the_cpu(unet(peer)), unet(own).to(device)
    ours.load_state_dict(theirs.state_dict())

    def losses(model, x):
        return twenty_losses(model, lambda model: (model(x).features - x.features.abs()).square().mean())

    assert losses(ours, scene(own, device)) == pytest.approx(losses(theirs, scene(peer)), rel=1e-4)


def test_no_rows_give_a_zero_weight_gradient(device):
    model = unet(own).to(device)
    model(scene(own, device).select_by_index(slice(0))).dense().sum().backward()
    assert all(torch.equal(parameter.grad, torch.zeros_like(parameter)) for parameter in model.parameters())


def test_opcheck(device):
    x, ops = scene(own, device), torch.ops.tenon
    sites, features = (x.indices, 2, x.spatial_shape), x.features.requires_grad_()
    kernel_map = ops.sparse_map(*sites, [1, *[3] * 3, *[1] * 3, *[0] * 3, *[1] * 3, *[0] * 3], None, [], True)
    weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 3, 3, 3, 6), 4))
    torch.library.opcheck(ops.sparse_conv.default, (features, weight, *kernel_map, bias))
    torch.library.opcheck(ops.sparse_pool.default, (features, *kernel_map, "max", "relu"))
    torch.library.opcheck(ops.sparse_global_pool.default, (features, *sites, "mean"))
    torch.library.opcheck(ops.sparse_max_pool.default, (features, *kernel_map))
    winners = ops.sparse_max_pool(features, *kernel_map)[1]
    torch.library.opcheck(ops.sparse_unpool.default, (features, winners, *kernel_map))
    points = 9 * torch.rand(20, 3, device=device)
    torch.library.opcheck(ops.sparse_interpolate.default, (features, *sites, points, None, True, 0.0, 1.0))
    for channels_last in (False, True):
        torch.library.opcheck(ops.sparse_to_dense.default, (features, *sites, channels_last))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_float32_gradients_of_the_half_layer(device, dtype):
    x, layer = scene(own, device), own.SubMConv3d(6, 8, 3).to(device)
    with torch.autocast(device.type, dtype):
        output = layer(x).features
    got, expected = (torch.autograd.grad(y.float().sum(), layer.weight)[0] for y in (output, layer(x).features))
    assert (output.dtype, got.dtype) == (dtype, torch.float32)
    assert_close(got.to(dtype), expected)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: own.SubMConv3d(6, 4, 3)(x),
        lambda x: own.SparseMaxPool3d(2)(x),
        lambda x: own.SparseGlobalAvgPool()(x),
        lambda x: x.dense(),
        lambda x: tenon.voxelize(x.features, [1, 1, 1]),
        lambda x: tenon.cdist(x.features, torch.ones(2, 6)),
        lambda x: tenon.knn(x.features, torch.ones(2, 6), 1),
        lambda x: tenon.sample_points(x.features[None], torch.ones(2, 2)),
        lambda x: tenon.deform_conv2d(x.features[None, None, :2], torch.ones(1, 2, 2, 6), torch.ones(1, 1, 1, 1)),
    ],
)
def test_a_tangent_is_refused_rather_than_dropped(operator):
    x, forward_ad = scene(own), torch.autograd.forward_ad
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(RuntimeError, match="no forward-mode derivatives"):
        operator(x.replace_feature(forward_ad.make_dual(x.features, x.features)))


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse, self.deform = unet(own), tenon.DeformConv2d(6, 2, 1)

    def forward(self, rows):
        birds_eye = self.sparse(scene(own).select_by_index(rows)).dense().sum(2)
        return self.deform(birds_eye, birds_eye[:, :2]).square().mean()


RANK_ROWS = [slice(None), slice(0)]


def two_steps(rank, port, folder):
    torch.distributed.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Both())
    for _ in range(2):
        model.zero_grad()
        model(RANK_ROWS[rank]).backward()
    torch.save([parameter.grad for parameter in model.parameters()], folder / str(rank))
    torch.distributed.destroy_process_group()


def test_two_ranks_average_their_gradients_when_one_has_no_voxels(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(two_steps, (port, tmp_path), 2)
    torch.manual_seed(0)
    model = Both()
    expected = torch.autograd.grad(sum(model(rows) for rows in RANK_ROWS) / 2, model.parameters())
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / str(rank)), list(expected))
