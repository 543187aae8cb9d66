"""tenon.ocnn against ocnn, which runs on the CPU."""

import copy
import inspect
import pickle
import subprocess

import numpy as np
import ocnn
import pytest
import tenon.ocnn as own
import torch
from closeness import assert_close
from encoders import ROOM_X4
from safetensors.torch import save_file
from torch.nn.utils import prune

KERNELS = ["333", "222", "311", "131", "113", "331", "313", "133"]
DEPTH = 5


@pytest.fixture(autouse=True)
def ocnn_without_triton(monkeypatch):
    monkeypatch.setattr(inspect.getmodule(ocnn.nn.OctreeConv), "DISABLE_TRITON", True)


def cloud(batch_size=3):
    """Sample 1 stays empty."""
    points = torch.nn.functional.normalize(torch.randn(500, 3)) * 0.9
    samples = torch.randint(2, (500, 1)) * (batch_size - 1)
    return ocnn.octree.Points(points, points / 0.9, torch.rand(500, 3), batch_id=samples, batch_size=batch_size)


def built(octree_class, points, depth=DEPTH):
    octree = octree_class(depth, 2, points.batch_size)
    octree.build_octree(points)
    octree.construct_all_neigh()
    return octree


@pytest.fixture(params=["Tenon's", "ocnn's"])
def trees(request, device):
    """The tree that Tenon's layers get, and that of the reference."""
    points = cloud()
    theirs = built(ocnn.octree.Octree, points)
    return built(own.Octree, points.to(device)) if request.param == "Tenon's" else theirs.to(device), theirs


def rows(octree, depth, nempty, channels=6):
    return torch.randn(int((octree.nnum_nempty if nempty else octree.nnum)[depth]), channels)


def compare(name, arguments, options, trees, data, call):
    """The result and every gradient of `call(layer, data, octree)`."""
    ours, theirs = (getattr(package, name)(*arguments, **options) for package in (own, ocnn.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(theirs.state_dict())
    results = []
    for layer, octree in zip((ours, theirs), trees, strict=True):
        inputs = [data.to(octree.device, copy=True).requires_grad_(), *layer.to(octree.device).parameters()]
        output = call(layer, inputs[0], octree)
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("source", ["random", "real"])
def test_keys_neighbours_and_leaves_equal_ocnns(device, data, source):
    points, depth = cloud(), DEPTH
    if source == "real":
        data(f"clouds/{ROOM_X4.scan}")
        scans, depth = ROOM_X4.points() / 20.48, 10
        samples = torch.arange(4).repeat_interleave(scans.shape[1])[:, None]
        points = ocnn.octree.Points(scans.flatten(0, 1), batch_id=samples, batch_size=4)
    theirs, ours = built(ocnn.octree.Octree, points, depth), own.Octree(depth, 2, points.batch_size)
    assert torch.equal(
        ours.build_octree(points.to(device)).cpu(), ocnn.octree.Octree(depth, 2, points.batch_size).build_octree(points)
    )
    assert torch.equal(ours.nnum, theirs.nnum) and torch.equal(ours.nnum_nempty, theirs.nnum_nempty)
    for d in range(depth + 1):
        assert torch.equal(ours.keys[d].cpu(), theirs.keys[d]) and torch.equal(
            ours.children[d].cpu(), theirs.children[d]
        )
        for nempty in (False, True):
            assert torch.equal(torch.stack(ours.xyzb(d, nempty)).cpu(), torch.stack(theirs.xyzb(d, nempty)))
            for kernel, stride in [("333", 1), ("222", 2), ("313", 2)] * (d > 0):
                assert torch.equal(
                    ours.get_neigh(d, kernel, stride, nempty).cpu(), theirs.get_neigh(d, kernel, stride, nempty)
                )
    if source == "random":
        assert_close(ours.get_input_feature("NDLPF"), theirs.get_input_feature("NDLPF"))
        return
    # ocnn's float32 sums drift in leaves of thousands of points, so the means are checked against float64.
    leaves = ocnn.octree.Octree(depth, 2, 4).build_octree(points)
    sums = torch.zeros(int(leaves.max()) + 1, 3, dtype=torch.float64).index_add_(0, leaves, points.points.double())
    assert_close(ours.get_input_feature("P", True), sums / leaves.bincount()[:, None])


@pytest.mark.parametrize("nempty", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", ["OctreeConv", "OctreeDeconv", "OctreeDWConv", "OctreeGroupConv", "OctreeAvgPool"])
def test_layers_match_ocnn_for_every_kernel(trees, name, stride, nempty):
    widths = {"OctreeDWConv": [6], "OctreeAvgPool": []}.get(name, [6, 4])
    extra = {
        "OctreeGroupConv": {"group": 2},
        "OctreeConv": {"method": "block_gemm"},
        "OctreeDeconv": {"method": "block_gemm"},
    }
    options = {"nempty": nempty} | extra.get(name, {}) | ({"use_bias": True} if widths else {})
    for kernel, depth in [*((kernel, DEPTH - 1) for kernel in KERNELS), ("333", 2)]:
        arguments = [*widths, [int(extent) for extent in kernel], stride]
        compare(
            name,
            arguments,
            options,
            trees,
            rows(trees[1], depth, nempty),
            lambda layer, x, octree, depth=depth: layer(x, octree, depth),
        )


@pytest.mark.parametrize("nempty", [False, True])
def test_pooling_and_unpooling_match_ocnn(trees, nempty):
    # Whole numbers make ties common.
    data = rows(trees[1], DEPTH, nempty).round()
    for name in ("OctreeMaxPool", "OctreeGlobalPool"):
        compare(name, [nempty], {}, trees, data, lambda layer, x, octree: layer(x, octree, DEPTH))
    indices = ocnn.nn.OctreeMaxPool(nempty, True)(data, trees[1], DEPTH)[1]
    assert torch.equal(own.OctreeMaxPool(nempty, True)(data.to(trees[0].device), trees[0], DEPTH)[1].cpu(), indices)
    parents = rows(trees[1], DEPTH - 1, nempty)
    compare(
        "OctreeMaxUnpool",
        [nempty],
        {},
        trees,
        parents,
        lambda layer, x, octree: layer(x, indices.to(x.device), octree, DEPTH - 1),
    )


@pytest.mark.parametrize("nempty", [False, True])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_reading_at_points_matches_ocnn(trees, method, nempty):
    points = torch.cat([(torch.rand(900, 3) * 2.1 - 1.05), torch.randint(3, (900, 1))], 1)
    data = rows(trees[1], 4, nempty)
    compare(
        "OctreeInterp",
        [method, nempty, True],
        {},
        trees,
        data,
        lambda layer, x, octree: layer(x, octree, 4, points.to(x.device, copy=True)),
    )
    for options, box in [({"rescale_pts": False}, ()), ({}, (torch.tensor([-1.0, -2, -1.5]), 2.0))]:

        def read(layer, x, octree, box=box):
            corners = [corner.to(x.device) if torch.is_tensor(corner) else corner for corner in box]
            return layer(x, octree, 4, (points * torch.tensor([1 if box else 16] * 3 + [1])).to(x.device), *corners)

        compare("OctreeInterp", [method, nempty, True], options, trees, data, read)
    if nempty or method == "nearest":
        compare("OctreeUpsample", [method, nempty], {}, trees, data, lambda layer, x, octree: layer(x, octree, 4))
    # In other cases ocnn's upsampling wraps around the cube, which its interpolation can be told not to.
    data, centres = rows(trees[1], 3, nempty), torch.stack(trees[1].xyzb(5, nempty), 1).float()
    centres[:, :3] = (centres[:, :3] + 0.5) / 4
    expected = ocnn.nn.OctreeInterp(method, nempty, True, False)(data, trees[1], 3, centres)
    assert_close(own.OctreeUpsample(method, nempty)(data.to(trees[0].device), trees[0], 3, 5), expected)


def test_ocnns_networks_give_the_same_output_with_tenons_layers(trees):
    theirs = ocnn.models.SegNet(4, 3, 3, "linear").eval(), ocnn.models.ResNet(4, 3, 1, 3, True).eval()
    points = torch.cat([torch.rand(300, 3) * 1.6 - 0.8, torch.zeros(300, 1)], 1)
    for reference, nempty, extra in zip(theirs, (False, True), ([points], []), strict=True):
        model = own.convert(copy.deepcopy(reference))
        assert not any(type(module).__module__.startswith("ocnn.nn") for module in model.modules())
        outputs = [
            each.to(octree.device)(
                octree.get_input_feature("ND", nempty), octree, DEPTH, *(x.to(octree.device, copy=True) for x in extra)
            )
            for each, octree in zip((model, reference), trees, strict=True)
        ]
        assert_close(*outputs)


def test_converted_layers_keep_their_settings_and_parameters(trees):
    data, device = rows(trees[1], DEPTH, True), trees[0].device
    for theirs in (ocnn.nn.OctreeGroupConv(6, 4, [3, 1, 3], 2, True, True, 2), ocnn.nn.OctreeDWConv(6, nempty=True)):
        expected, ours = theirs(data, trees[1], DEPTH), own.convert(theirs)
        assert ours is not theirs and {*map(id, ours.parameters())} == {*map(id, theirs.parameters())}
        assert_close(ours.to(device)(data.to(device), trees[0], DEPTH), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("attach", ["prune", "weight_norm", "parametrize", "hook"])
@pytest.mark.parametrize("grouped", [False, True])
def test_conversion_keeps_all_that_is_attached(trees, attach, grouped):
    theirs = ocnn.nn.OctreeGroupConv(6, 4, group=2) if grouped else ocnn.nn.OctreeConv(6, 4, method="block_gemm")
    {
        "prune": lambda layer: prune.l1_unstructured(layer, "weights", 0.5),
        "weight_norm": lambda layer: torch.nn.utils.weight_norm(layer, "weights"),
        "parametrize": lambda layer: torch.nn.utils.parametrizations.weight_norm(layer, "weights"),
        "hook": lambda layer: layer.register_forward_hook(lambda *call: call[2] + 1),
    }[attach](theirs.convs[1] if grouped else theirs)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    data, names, device = rows(trees[1], DEPTH, False), list(theirs.state_dict()), trees[0].device
    expected = theirs(data, trees[1], DEPTH)
    for parameter in theirs.parameters():
        parameter.data.neg_()
    model = own.convert(torch.nn.Sequential(theirs))[0].to(device)
    for parameter in model.parameters():
        parameter.data.neg_()
    assert list(model.state_dict()) == names and isinstance(model, own.OctreeGroupConv if grouped else own.OctreeConv)
    assert_close(model(data.to(device), trees[0], DEPTH), expected)


def test_assigned_attributes_count_as_in_ocnn(trees):
    def call(layer, x, octree):
        layer.kernel, layer.kernel_size, layer.use_bias = "131", [1, 3, 1], False
        return layer(x, octree, DEPTH) + 0 * layer.bias

    compare(
        "OctreeConv",
        [6, 4, [3, 1, 1]],
        {"use_bias": True, "method": "block_gemm"},
        trees,
        rows(trees[1], DEPTH, False),
        call,
    )
    layer = own.OctreeAvgPool([3], 1)
    layer.kernel = "131"
    with pytest.raises(ValueError, match="assign both"):
        layer(rows(trees[1], DEPTH, False), trees[0], DEPTH)


def test_maps_follow_a_hidden_change_of_ocnns_octree(device):
    octree, layer = built(ocnn.octree.Octree, cloud()).to(device), own.OctreeConv(6, 4).to(device)
    data = rows(octree, DEPTH, False).to(device)
    before = layer(data, octree, DEPTH)
    octree.keys[DEPTH].data.copy_(octree.keys[DEPTH].flip(0))
    assert_close(layer(data.flip(0), octree, DEPTH).flip(0), before)


def test_tenons_octree_is_pickled_moved_and_read_only(device):
    octree, layer = built(own.Octree, cloud()), own.OctreeConv(6, 4, stride=2)
    data = rows(octree, DEPTH, False)
    expected = layer(data, octree, DEPTH)
    octree.rows(DEPTH).coordinates.zero_()
    for twin in (octree.to(device), pickle.loads(pickle.dumps(octree)).to(device)):
        assert_close(layer.to(device)(data.to(device), twin, DEPTH), expected)
    with pytest.raises(TypeError):
        octree.children[DEPTH] = None


@torch.no_grad()
def test_gpu_an_octree_serves_two_streams_and_a_graph(cuda):
    octree, twin = (own.Octree(DEPTH, 2, 3) for _ in range(2))
    points, layer, graph = cloud().to(cuda), own.OctreeConv(6, 4).to(cuda), torch.cuda.CUDAGraph()
    octree.build_octree(points), twin.build_octree(points)
    data = rows(octree, DEPTH, False).to(cuda)
    expected = layer(data, twin, DEPTH)
    with torch.cuda.graph(graph):
        results = [layer(data, octree, DEPTH)]
    for delay in (200_000_000, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(layer(data, octree, DEPTH))
    torch.cuda.synchronize()
    graph.replay()
    assert all(torch.equal(result, expected) for result in results)


def test_octformers_depthwise_constructor():
    layer = own.dwconv.OctreeDWConv(96, [3], True, use_bias=False)
    assert (layer.stride, layer.nempty, layer.weights.shape) == (1, True, (27, 1, 96))
    with pytest.raises(ValueError, match="stride is True; pass nempty by name"):
        own.OctreeDWConv(96, [3], True, use_bias=False)


def test_signatures_are_ocnns():
    names = [name for name in own.__all__ if name.lower().startswith("octree") and name != "Octree"]
    pairs = [(getattr(own, name), getattr(ocnn.nn, name)) for name in names]
    for pair in [*pairs, (own.Octree.build_octree, ocnn.octree.Octree.build_octree)]:
        ours, theirs = (inspect.signature(each).parameters.values() for each in pair)
        assert [(p.name, [3] if p.default == (3,) else p.default) for p in ours] == [
            (p.name, p.default) for p in theirs
        ]


@pytest.mark.parametrize(("dtype", "val"), [(torch.float32, 0), (torch.float32, -1), (torch.int64, -1)])
def test_padding_matches_ocnn(trees, dtype, val):
    data = (9 * rows(trees[1], DEPTH, True)).to(dtype)
    padded = own.octree_pad(data.to(trees[0].device), trees[0], DEPTH, val)
    assert torch.equal(padded.cpu(), ocnn.nn.octree_pad(data, trees[1], DEPTH, val))
    assert torch.equal(own.octree_depad(padded, trees[0], DEPTH).cpu(), data)
    assert torch.equal(own.octree_pad(data[:, 0].to(trees[0].device), trees[0], DEPTH, val), padded[:, 0])


def test_a_bounding_box_gives_ocnns_tree(device):
    points, corner = cloud(), torch.tensor([-1.3, -0.95, -2.1])
    theirs, ours = (octree_class(9, 2, 3) for octree_class in (ocnn.octree.Octree, own.Octree))
    expected = theirs.build_octree(points, corner, 1.7)
    assert torch.equal(ours.build_octree(points.to(device), corner.to(device), 1.7).cpu(), expected)
    assert torch.equal(ours.key(9).cpu(), theirs.key(9))
    assert_close(ours.get_input_feature("NPF"), theirs.get_input_feature("NPF"))


def test_maps_made_in_inference_mode_serve_training(trees):
    layer, data = own.OctreeConv(6, 4).to(trees[0].device), rows(trees[1], DEPTH, False).to(trees[0].device)
    with torch.inference_mode():
        own.OctreeGlobalPool()(layer(data, trees[0], DEPTH), trees[0], DEPTH)
    own.OctreeGlobalPool()(layer(data, trees[0], DEPTH), trees[0], DEPTH).sum().backward()
    assert layer.weights.grad.any()


def test_maps_follow_an_octree_that_is_split(device):
    octree, layer = ocnn.octree.init_octree(4, 2, 1, device), own.OctreeConv(2, 2, nempty=True).to(device)
    for first, kept in [(0, 40), (20, 9), (3, 9)]:
        split = (torch.arange(64, device=device) - first) % 64 < kept
        fresh, data = ocnn.octree.init_octree(4, 2, 1, device), torch.randn(kept, 2, device=device)
        for tree in (octree, fresh):
            tree.octree_split(split.int(), 2)
        assert torch.equal(layer(data, octree, 2), layer(data, fresh, 2))


def test_the_far_side_is_the_last_cell_and_misuse_is_named(device):
    def build(*values):
        octree = own.Octree(16)
        octree.build_octree(own.Points(torch.tensor([[0.0, 0, 0], values], device=device)))
        return octree

    octree = build(1, -1, 1)
    assert [axis.tolist() for axis in octree.xyzb(16, True)] == [[65535, 32768], [0, 32768], [65535, 32768], [0, 0]]
    with pytest.raises(RuntimeError, match="row 1 of points has NaN in column 1"):
        build(0, float("nan"), 0)
    with pytest.raises(RuntimeError, match=r"row 1 of points has 1\.5 in column 0"):
        build(1.5, 0, 0)
    with pytest.raises(ValueError, match="depth is 17; this octree has depths 0 to 16"):
        own.OctreeDeconv(1, 1, stride=2, nempty=True)(torch.ones(2, 1), octree, 16)
    with pytest.raises(RuntimeError, match="features has 3 rows; the map was built for 2 input rows"):
        own.OctreeConv(1, 1, nempty=True).to(device)(torch.ones(3, 1, device=device), octree, 16)
    with pytest.raises(ValueError, match="depth is 17"):
        own.Octree(17)


@torch.no_grad()
def test_the_example_matches_ocnn(device, tmp_path):
    points = torch.randn(3000, 3) * torch.tensor([0.3, 0.3, 0.01])
    octree, depth, weights = built(ocnn.octree.Octree, ocnn.octree.Points(points / 10.24), 11), 11, {}
    x = octree.get_input_feature("LP", True)

    def run(name, layer, x, depth):
        norm = torch.nn.BatchNorm1d(layer.out_channels).eval()
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor += 0.1 * torch.randn_like(tensor)
        weights[f"{name}.conv.weights"] = layer.weights
        weights.update({f"{name}.bn.{key}": value for key, value in norm.state_dict().items()})
        return norm(layer(x, octree, depth))

    for name, width, stride in [
        ("convs.0", 24, 1),
        ("downsamples.0", 48, 2),
        ("convs.1", 48, 1),
        ("downsamples.1", 96, 2),
        ("proj", 96, 1),
    ]:
        layer = ocnn.nn.OctreeConv(x.shape[1], width, [4 - stride], stride, True, "block_gemm")
        x, depth = run(f"patch_embed.{name}", layer, x, depth).relu(), depth + 1 - stride
    x = x + run("layers.0.blocks.0.cpe", ocnn.nn.OctreeDWConv(96, nempty=True), x, depth)
    save_file({f"backbone.{key}": value for key, value in weights.items()}, tmp_path / "weights")
    points.numpy().tofile(tmp_path / "scan.bin")
    on = "gpu" if device.type == "cuda" else "cpu"
    command = [
        "octree_embed",
        "scan.bin",
        "--weights",
        "weights",
        "--radius",
        "10.24",
        "--device",
        on,
        "--output",
        "tokens",
    ]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert_close(torch.from_numpy(np.fromfile(tmp_path / "tokens", np.float32)).view(x.shape), x, 1e-4)
