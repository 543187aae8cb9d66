"""Whole encoders against spconv on one CPU thread: from Python, and through the C++ example."""

import subprocess

import numpy as np
import pytest
import spconv.pytorch as peer
import tenon.spconv as own
import torch
from closeness import assert_close
from encoders import LIDAR, ROOM_X4, by_coordinate, encoder, on_the_cpu
from PIL import Image
from safetensors.torch import save_file
from spconv.pytorch.utils import PointToVoxel

pytestmark = pytest.mark.usefixtures("one_thread")

# Voxel size, range, features, most voxels and most points; then the grid.
SETTINGS = {
    "second": (([0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1], 4, 40_000, 5), [41, 1600, 1408]),
    "centerpoint": (([0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3], 4, 120_000, 10), [41, 1440, 1440]),
}


@pytest.mark.parametrize("scene", [LIDAR._replace(copies=2), ROOM_X4._replace(copies=1)], ids=["lidar", "room"])
@pytest.mark.parametrize("network", SETTINGS)
@torch.no_grad()
def test_encoders_match_spconv_on_real_scans(device, data, network, scene):
    data(f"clouds/{scene.scan}")
    theirs, ours, indices = on_the_cpu(encoder(peer, network)), encoder(own, network), scene.voxels()
    ours.load_state_dict(theirs.state_dict())
    features, grid = torch.randn(len(indices), 4), (list(scene.shape), scene.copies)
    expected = by_coordinate(theirs(peer.SparseConvTensor(features, indices, *grid)))
    got = by_coordinate(ours.to(device)(own.SparseConvTensor(features.to(device), indices.to(device), *grid)))
    assert torch.equal(got[0], expected[0])
    assert_close(got[1], expected[1])


def lidar_encoder(folder, *arguments):
    return subprocess.run(["lidar_encoder", *map(str, arguments)], cwd=folder, text=True, capture_output=True)


@pytest.mark.parametrize("source", ["random", "real"])
@pytest.mark.parametrize("network", SETTINGS)
@torch.no_grad()
def test_the_example_matches_spconv(device, data, tmp_path, network, source):
    points = torch.randn(5000, 4) * torch.tensor([2, 2, 0.2, 1])
    if source == "real":
        points = torch.from_numpy(np.fromfile(data("clouds/smallgicp_source.bin"), np.float32)).view(-1, 4)
    (voxel_settings, shape), model = SETTINGS[network], on_the_cpu(encoder(peer, network))
    voxels, cells, counts = PointToVoxel(*voxel_settings)(points)
    x = peer.SparseConvTensor(voxels.sum(1) / counts[:, None], torch.nn.functional.pad(cells, (1, 0)), shape, 1)
    expected = model(x).dense()

    weights = model.state_dict()
    if network == "second":
        # As mmcv saves a whole detector.
        weights = {
            f"middle_encoder.{key}": (value.movedim(0, -1) if value.dim() > 1 else value).contiguous()
            for key, value in weights.items()
        }
    save_file(weights, tmp_path / "weights")
    points.numpy().tofile(tmp_path / "scan.bin")
    on = "gpu" if device.type == "cuda" else "cpu"
    done = lidar_encoder(
        tmp_path, "scan.bin", "--network", network, "--weights", "weights", "--device", on, "--output", "map"
    )
    assert done.returncode == 0 and f"voxels per level: {len(cells)} " in done.stdout, done.stderr
    assert_close(torch.from_numpy(np.fromfile(tmp_path / "map", np.float32)).view(expected.shape), expected)
    picture = torch.tensor(np.array(Image.open(tmp_path / "birds_eye.png")))
    assert torch.equal(picture[::3, ::3].flip(0) > 0, expected[0].flatten(0, 1).any(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scan.bin"], "scan.bin has 60 bytes, which is not a whole number of points of 4 float32 columns"),
        (["absent.bin"], "cannot read absent.bin"),
        (["scan.bin", "--columns", "2"], "--columns is 2"),
        (["scan.bin", "--columns", "5", "--weights", "scan.bin"], "scan.bin is not a usable safetensors file"),
        (["--network", "pillars"], "--network cannot be pillars"),
    ],
)
def test_the_example_names_bad_input(tmp_path, arguments, message):
    np.ones(15, np.float32).tofile(tmp_path / "scan.bin")
    done = lidar_encoder(tmp_path, *arguments)
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "birds_eye.png").exists()
