"""Kernel maps never outlive their sites, and tensors are joined only on the same sites."""

import copy
import pickle

import pytest
import tenon
import tenon.spconv as own
import torch
from closeness import assert_close
from test_sparse import scene


def fresh(x, features=None, indices=None):
    parts = x.features if features is None else features, (x.indices if indices is None else indices).clone()
    return own.SparseConvTensor(*parts, x.spatial_shape, x.batch_size)


def kernels_in(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {event.key: event.count for event in profile.key_averages()}


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("made_by_a_layer", [False, True])
def test_a_change_that_no_version_counter_shows_is_followed(device, key, made_by_a_layer):
    x, layer = scene(own, device), own.SubMConv3d(6, 4, 3, indice_key=key).to(device)
    x = own.SparseMaxPool3d(2)(x) if made_by_a_layer else x
    before = layer(x).features
    x.indices.data[:, 1] = x.spatial_shape[0] - 1 - x.indices[:, 1]
    assert torch.equal(layer(x).features, layer(fresh(x)).features) and not torch.allclose(layer(x).features, before)
    x.indices.data[0, 1] = -1
    for each in (layer, own.SparseConv3d(6, 4, 3, 2).to(device)):
        with pytest.raises(tenon.Error, match="outside spatial_shape"):
            each(x)


def test_a_key_gives_way_to_a_visible_change(device):
    layer = own.SubMConv3d(6, 6, 3, indice_key="k").to(device)
    y = layer(scene(own, device))
    y.indices.copy_(y.indices.flip(0))
    assert torch.equal(layer(y).features, layer(fresh(y)).features)
    y.indices = y.indices.roll(1, 0)
    assert torch.equal(layer(y).features, layer(fresh(y)).features)


def test_gpu_a_key_and_tenons_own_sites_reuse_their_maps(cuda):
    def maps(*layers):
        return kernels_in(lambda: own.SparseSequential(*layers).to(cuda)(scene(own, cuda)))["sparse_map_table"]

    def three(key):
        return [own.SubMConv3d(6, 6, 3, indice_key=key) for _ in range(3)]

    assert (maps(*three("k")), maps(*three(None)), maps(own.SparseMaxPool3d(2), *three(None))) == (1, 3, 2)


@pytest.mark.parametrize("key", [None, "k"])
@torch.no_grad()
def test_gpu_a_replay_builds_its_maps(cuda, key):
    x, graph = scene(own, cuda), torch.cuda.CUDAGraph()
    model = own.SparseSequential(*(own.SubMConv3d(6, 6, 3, indice_key=key) for _ in range(2))).to(cuda)
    warm = model(x)
    with torch.cuda.graph(graph):
        got, onward = model(x).features, model(warm).features
    x.indices.copy_(x.indices.flip(0))
    graph.replay()
    assert_close(got, model(fresh(x)).features)
    assert_close(onward, model(fresh(x, warm.features)).features)
    x.indices[0] = x.indices[1]
    graph.replay()
    assert got.isnan().all()
    with pytest.raises(tenon.Error, match="a CUDA graph cannot capture it"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        own.SparseMaxPool3d(2)(x.replace_feature(x.features + 1))


@pytest.mark.parametrize("made_by_a_layer", [False, True])
@torch.no_grad()
def test_gpu_two_streams_read_one_tensor(cuda, made_by_a_layer):
    x, layer = scene(own, cuda, (30, 30, 30)), own.SubMConv3d(6, 4, 3).to(cuda)
    x, twin = (own.SparseMaxPool3d(2)(each) for each in (x, x)) if made_by_a_layer else (x, fresh(x))
    expected, results = layer(twin).features, []
    torch.cuda.synchronize()
    for delay in (200_000_000, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(layer(x).features)
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_tensors_are_joined_only_on_the_same_sites(device):
    def line(cells, values):
        indices = torch.tensor([[0, cell] for cell in cells], dtype=torch.int32, device=device)
        return own.SparseConvTensor(torch.tensor(values, device=device)[:, None], indices, [4], 1)

    a, b = line([0, 1], [1.0, 2.0]), line([1, 3], [10.0, 20.0])
    joins = [lambda: a + b, lambda: own.AddTable()([a, b]), lambda: own.JoinTable()([a, b])]
    joins += [lambda size=size: own.SubMConv1d(1, 1, size).to(device)(a, add_input=b) for size in (1, 3)]
    for join in joins:
        with pytest.raises(ValueError, match="must have the same sites"), torch.no_grad():
            join()
    assert (a + line([0, 1], [10.0, 20.0])).features.flatten().tolist() == [11, 22]
    down = own.SparseMaxPool1d(2)
    assert (down(b) + down(b)).features.flatten().tolist() == [20, 40]


def test_a_tensor_is_copied_and_pickled_with_its_keys(device):
    down, up = (
        own.SparseConv3d(6, 6, 2, 2, indice_key="down").to(device),
        own.SparseInverseConv3d(6, 6, 2, "down").to(device),
    )
    with torch.no_grad():
        y = own.SubMConv3d(6, 6, 3, indice_key="k").to(device)(down(scene(own, device)))
    for twin in (copy.copy(y), copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert torch.equal(up(twin).features, up(y).features) and torch.equal(up(twin).indices, up(y).indices)


@pytest.mark.parametrize("kernel", [1, 3])
def test_assigned_attributes_count(device, kernel):
    from cumm import tensorview

    x, layer = scene(own, device), own.SubMConv3d(6, 4, kernel).to(device).eval()
    plain, kinds = layer(x).features, tensorview.gemm.Activation
    layer.act_alpha = 0.25
    for kind, expected in {
        kinds.ReLU: plain.relu(),
        kinds.Sigmoid: plain.sigmoid(),
        kinds.LeakyReLU: plain.max(plain / 4),
        kinds.None_: plain,
    }.items():
        layer.act_type = kind
        with torch.no_grad():
            assert_close(layer(x).features, expected)
    layer.act_type = "Tanh"
    with pytest.raises(ValueError, match="act_type is Tanh"):
        layer(x)
    layer.act_type, x._features = None, torch.zeros_like(x.features)
    assert_close(layer(x).features, layer.bias.expand_as(plain))
    pool = own.SparseMaxPool3d(3)
    pool.subm = True
    assert pool(x).indices is x.indices
