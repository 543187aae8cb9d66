"""What frameworks use of spconv besides its layers."""

import numpy as np
import spconv.utils
import tenon.spconv as own
import torch
from closeness import assert_close
from cumm import tensorview
from tenon.spconv import functional, utils
from test_sparse import scene


def test_the_numpy_voxelisers_give_spconvs_voxels():
    points, size, bounds = (torch.rand(3000, 4) * 5).numpy(), [0.5, 0.4, 1.0], [0, 0, 1, 4, 4, 4]
    peer = spconv.utils.Point2VoxelCPU3d(size, bounds, 4, 150, 5)
    expected = [x.numpy() for x in peer.point_to_voxel(tensorview.from_numpy(points))]
    named = utils.VoxelGeneratorV2(size, bounds, 5, 150).generate(points)
    for found in (
        [
            x.numpy()
            for x in utils.Point2VoxelCPU3d(size, bounds, 4, 150, 5).point_to_voxel(tensorview.from_numpy(points))
        ],
        utils.VoxelGenerator(size, bounds, 5).generate(points, 150),
        [named[key] for key in ("voxels", "coordinates", "num_points_per_voxel")],
    ):
        for pair in zip(found, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    assert utils.VoxelGenerator(size, bounds, 5).grid_size.tolist() == [8, 10, 3]


def test_tensors_on_different_sites_are_added(device):
    x = scene(own, device)
    x.features.requires_grad_()
    a, b = x.select_by_index(slice(0, 200)), x.select_by_index(slice(120, None))
    for total in (functional.sparse_add(a, b), own.AddTableMisaligned()([a, b])):
        assert len(total.features) == len(x.features)
        assert_close(total.dense(), a.dense() + b.dense())
    (gradient,) = torch.autograd.grad(total.features.sum(), x.features)
    assert gradient[:, 0].tolist() == [1] * 120 + [2] * 80 + [1] * (len(x.features) - 200)
    assert torch.equal(functional.sparse_add(b, x).indices, x.indices)


def test_features_may_have_any_rank(device):
    x = scene(own, device)
    heads = own.SparseConvTensor(x.features.unflatten(1, (2, 3)), x.indices, x.spatial_shape, 2)
    assert torch.equal(heads.dense(), x.dense().unflatten(1, (2, 3)))


def test_a_model_runs_after_its_batch_norms_are_made_synchronised():
    model, x = own.SparseSequential(own.SubMConv3d(6, 4, 3), own.SparseBatchNorm(4)), scene(own)
    model(x)
    expected = model.eval()(x).features
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(converted[1], torch.nn.SyncBatchNorm)
    assert torch.equal(converted(x).features, expected) and torch.equal(converted[1](model[0](x)).features, expected)
