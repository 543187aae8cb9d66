"""Checkpoints in the layouts of spconv's earlier releases and mmcv."""

import pytest
import tenon.spconv as own
import torch
from closeness import assert_close
from test_sparse import scene
from torch.nn.utils import prune


def network(*widths, kernels=(3, 3, 3)):
    return own.SparseSequential(
        *(own.SubMConv3d(a, b, k) for a, b, k in zip(widths, widths[1:], kernels, strict=False))
    )


def stored(model, *axes):
    """With the output channels of each weight moved, and without metadata."""
    moved = dict(zip((f"{index}.weight" for index in range(len(model))), axes, strict=True))
    return {key: value.movedim(0, moved.get(key, 0)).contiguous() for key, value in model.state_dict().items()}


def assert_same(model, source):
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("widths", "kernels", "axes"),
    [
        ((3, 3, 8, 8), (3, 3, 3), (0, 0, 0)),
        ((3, 3), (3,), (0,)),
        ((3, 3, 8, 8), (3, 3, 3), (-1, -1, -1)),
        ((8, 8, 3, 3), (3, 3, 3), (-1, -1, -1)),
        ((3, 3, 8, 8), (3, 3, 3), (-2, -2, -2)),
        ((8, 8, 8, 4), (5, 3, 3), (-2, 0, 0)),
        ((4, 8, 16), (3, 3), (-1, 0)),
    ],
    ids=["today", "fits all", "1.x", "1.x, ambiguous at both ends", "2.1 on the CPU", "2.1 on a GPU", "merged"],
)
@pytest.mark.parametrize("assign", [False, True])
def test_the_whole_checkpoint_decides_the_layout(widths, kernels, axes, assign):
    source, model = (network(*widths, kernels=kernels) for _ in range(2))
    state = stored(source, *axes)
    model.load_state_dict(state, assign=assign)
    assert_same(model, source)
    torch.testing.assert_close(state, stored(source, *axes))


@pytest.mark.parametrize(("layout", "axis"), [("spconv1", -1), ("spconv2.1-native", -2)])
def test_an_unsettled_layout_is_refused_until_it_is_named(layout, axis):
    source, model = (network(6, 6, 6) for _ in range(2))
    state, before = stored(source, axis, axis), model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"convert_state_dict\(model, state_dict, layout=\.\.\.\)"):
        model.load_state_dict(state, strict=False)
    assert torch.equal(model[0].weight, before)
    with pytest.raises(RuntimeError, match="checkpoint was not loaded"):
        model(scene(own))
    model.load_state_dict(own.convert_state_dict(model, state, layout=layout))
    assert torch.equal(model(scene(own)).features, source(scene(own)).features)
    with pytest.raises(ValueError, match=r"0\.weight has shape \[3, 3, 3, 6, 6\], which does not fit"):
        own.convert_state_dict(model, state, "spconv2")


def test_a_pruned_layer_follows_the_layout():
    source, model = (network(3, 3, 6) for _ in range(2))
    for each in (source, model):
        prune.random_unstructured(each[0], "weight", 0.5)
    model.load_state_dict({key: x.movedim(0, -1) for key, x in source.state_dict().items()})
    assert_same(model, source)


@pytest.mark.parametrize("written_by", ["mmcv", "Tenon", "Tenon, without metadata"])
def test_mmdetection3ds_loader_loads_every_layer(monkeypatch, written_by):
    def loader(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state = {key: value.movedim(-1, 0) for key, value in state.items()}
        torch.nn.Module._load_from_state_dict(self, state, prefix, metadata, *rest)

    monkeypatch.setattr(own.SparseModule, "_load_from_state_dict", loader)
    for widths in [(3, 3, 8, 8), (8, 8, 8, 8)]:
        source, model = network(*widths), network(*widths)
        state = source.state_dict() if written_by == "Tenon" else stored(source, *[-(written_by == "mmcv")] * 3)
        model.load_state_dict(state, strict=False)
        assert_same(model, source)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (own.SubMConv3d(4, 6, 3, dilation=2), "pad a dilated submanifold layer"),
        (own.SparseConv3d(4, 6, 1, 2), "ignore the stride"),
    ],
)
def test_layers_that_mmcv_computes_differently_are_refused(layer, message):
    state = {key: value.movedim(0, -1) for key, value in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match=message):
        own.convert_state_dict(layer, state, "spconv1")


@pytest.mark.parametrize("shape", [(1, 1, 1, 6, 7), (1, 1, 1, 7, 6), (7, 1, 1, 1, 6)])
def test_a_one_tap_weight_is_the_same_matrix_in_every_release(shape):
    layer, matrix, x = own.SubMConv3d(6, 7, 1, bias=False), torch.randn(6, 7), scene(own)
    layer.load_state_dict({"weight": matrix.view(shape)})
    assert_close(layer(x).features, x.features @ matrix)
