"""Rows at one site are summed as a layer's input, and each gets the site's output."""

import pytest
import tenon
import tenon.spconv as own
import torch
from closeness import assert_close
from test_sparse import scene

MODELS = {
    "submanifold": lambda: [own.SubMConv3d(6, 4, 3)],
    "even kernel": lambda: [own.SubMConv3d(6, 4, 2, indice_key="k")],
    "regular": lambda: [own.SparseConv3d(6, 4, 3, 2)],
    "transposed": lambda: [own.SparseConvTranspose3d(6, 4, 2, 2)],
    "max pool": lambda: [own.SparseMaxPool3d(2)],
    "average pool": lambda: [own.SparseAvgPool3d(3, 2)],
    "inverse": lambda: [own.SparseConv3d(6, 5, 2, 2, indice_key="k"), own.SparseInverseConv3d(5, 4, 2, "k")],
}


def with_repeats(device):
    """Distinct sites, each row's site among them, and a tensor of those rows."""
    sites = scene(own, device, dtype=torch.float64)
    count = len(sites.features)
    owners = torch.cat([torch.arange(count), torch.randint(count, (80,))])[torch.randperm(count + 80)].to(device)
    features = torch.randn(len(owners), 6, dtype=torch.float64, device=device, requires_grad=True)
    return sites, owners, own.SparseConvTensor(features, sites.indices[owners], sites.spatial_shape, 2)


def merged(sites, owners, features):
    return sites.replace_feature(
        features.new_zeros(len(sites.features), features.shape[1]).index_add(0, owners, features)
    )


def assert_same_with_gradients(got, expected, inputs):
    assert_close(got, expected)
    for pair in zip(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (got, expected)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", MODELS)
def test_a_layer_sums_the_rows_at_a_site(device, name):
    (sites, owners, x), model = with_repeats(device), own.SparseSequential(*MODELS[name]()).to(device, torch.float64)
    y, expected = model(x), model(merged(sites, owners, x.features))
    if name in ("submanifold", "even kernel", "inverse"):
        assert torch.equal(y.indices, x.indices)
        pair = y.features, expected.features[owners]
    else:
        assert len(y.features) == len(expected.features)
        pair = y.dense(), expected.dense()
    assert_same_with_gradients(*pair, [x.features, *model.parameters()])


def test_dense_sums_them_too(device):
    sites, owners, x = with_repeats(device)
    assert_same_with_gradients(x.dense(), merged(sites, owners, x.features).dense(), [x.features])


def test_layers_that_share_a_key_each_sum_their_own_input(device):
    sites, owners, x = with_repeats(device)
    first, second = (own.SubMConv3d(6, 6, 3, indice_key="k").to(device, torch.float64) for _ in range(2))
    between = first(merged(sites, owners, x.features)).features[owners]
    expected = second(merged(sites, owners, between)).features[owners]
    assert_same_with_gradients(second(first(x)).features, expected, [x.features, first.weight, second.weight])


def test_a_one_tap_layer_is_the_same_in_training_and_at_inference(device):
    x, layer = with_repeats(device)[2], own.SubMConv3d(6, 4, 1).to(device, torch.float64)
    trained = layer(x).features
    with torch.no_grad():
        assert_close(trained, layer.eval()(x).features)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_row_outside_the_grid_is_named(device, kernel):
    x = with_repeats(device)[2]
    x.indices[4, 1] = 9
    with pytest.raises(tenon.Error, match=r"row 4 .* outside spatial_shape \[9, 10, 11\]"):
        own.SubMConv3d(6, 4, kernel).to(device, torch.float64)(x)


@pytest.mark.parametrize("pool", [own.SparseMaxPool3d, own.SparseAvgPool3d])
def test_a_pool_that_keeps_its_sites_gives_each_row_the_result(device, pool):
    (sites, owners, x), layer = with_repeats(device), pool(3)
    layer.subm = True
    expected = layer(merged(sites, owners, x.features)).features[owners]
    assert_same_with_gradients(layer(x).features, expected, [x.features])


def test_a_half_type_is_summed_in_a_wider_one(device):
    indices = torch.zeros(3000, 3, dtype=torch.int32, device=device)
    x = own.SparseConvTensor(torch.ones(3000, 200, dtype=torch.float16, device=device), indices, [1, 1], 1)
    assert (x.dense() == 3000).all()


def test_a_residual_is_added_to_each_row(device):
    x, layer = with_repeats(device)[2], own.SubMConv3d(6, 6, 3).to(device, torch.float64)
    assert_close(layer(x, x).features, layer(x).features + x.features)
    with torch.no_grad():
        assert_close(layer(x, x).features, layer(x).features + x.features)
        with pytest.raises(tenon.Error, match="residual has shape"):
            layer(x, x.replace_feature(x.features[:, :1]))


def test_a_damaged_map_stays_in_bounds(device):
    x, ops = with_repeats(device)[2], torch.ops.tenon
    window = [1, *[3] * 3, *[1] * 3, *[0] * 3, *[1] * 3, *[0] * 3]
    memory, descriptor = ops.sparse_map(x.indices, 2, x.spatial_shape, window, None, [], True)
    words = torch.tensor([0, 5, -1, 2**31 - 1, -(2**31)], dtype=torch.int32)
    memory.view(torch.int32).copy_(words[torch.randint(5, (len(memory) // 4,))])
    sums = ops.sparse_pool(torch.ones_like(x.features), memory, descriptor, "sum", "none")
    assert ((sums >= 0) & (sums <= 27 * len(sums))).all()
    with pytest.raises(tenon.Error, match="sites repeat"):
        ops.sparse_neighbors(memory, descriptor, 27)
