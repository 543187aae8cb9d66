"""Running network files."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tenon
import tenon.spconv as own
import torch
from networks import Backbone, Everything, UNet, random_sites, trained
from safetensors.torch import load_file

FORMATS = Path(__file__).parents[1] / "formats"
STORED = FORMATS / "network-v1.onnx"
VOXELS = {"voxel_size": [0.5] * 3, "point_range": [-2] * 3 + [2] * 3, "max_points": 3}
# A layer's tolerance, for networks of up to 21 layers whose errors add as random ones do.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_same(got, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        for pair in zip(got, expected.values(), strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, own.SparseConvTensor):
        assert torch.equal(got.indices.cpu(), expected.indices)
        assert (got.spatial_shape, got.batch_size) == (expected.spatial_shape, expected.batch_size)
        assert_same(got.features, expected.features, tolerance)
    else:
        assert got.shape == expected.shape
        assert (got.cpu().double() - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    torch.manual_seed(0)
    model, path = trained(Everything(own)).requires_grad_(False), tmp_path_factory.mktemp("files") / "everything.onnx"
    tenon.export(model, (*random_sites(20, batch_size=1), 1), path, voxels=VOXELS)
    return model, path


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def scan(seed):
    """A street of 3,000 voxels: ground, and walls at distances that depend on the seed."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(6000, 4, generator=generator) * torch.tensor([12.8, 12.8, 4, 1])
    points[:3000, 2], points[3000:, 0] = 0.5, (points[3000:, 0] / 4).floor() * 3 + seed
    return tenon.voxelize(points, [0.2, 0.2, 0.1], [0, 0, 0, 12.8, 12.8, 4])[:2]


@pytest.mark.parametrize("kind", ["second", "centerpoint", "unet"])
def test_exported_on_one_scan_it_equals_spconv_on_another(device, kind, tmp_path):
    import spconv.pytorch as peer

    def build(package):
        return UNet(package, [40, 64, 64]) if kind == "unet" else Backbone(package, [41, 64, 64], kind == "centerpoint")

    torch.manual_seed(0)
    theirs, ours = trained(build(peer)), build(own).eval()
    ours.load_state_dict(theirs.state_dict())
    tenon.export(ours, tuple(part[:300] for part in scan(1)), tmp_path / "net.onnx")
    features, indices = (torch.cat(parts) for parts in zip(scan(2), scan(3), strict=True))
    indices[len(scan(2)[1]) :, 0] = 1
    # spconv's results on the CPU are wrong on more than one thread, and it adds a bias only on a GPU at inference.
    threads, _ = torch.get_num_threads(), torch.set_num_threads(1)
    for layer in theirs.modules():
        layer.training = isinstance(layer, peer.conv.SparseConvolution)
    with torch.no_grad():
        expected = theirs.to(device)(*on(device, features, indices)).cpu()
    torch.set_num_threads(threads)
    for dtype, tolerance in TOLERANCES.items():
        network = tenon.Network(tmp_path / "net.onnx", device, dtype)
        for _ in range(2):
            got = network(*on(device, features, indices))
            assert (got.dtype, got.device.type) == (dtype, device.type)
            assert_same(got, expected, tolerance)


def test_frames_of_any_size_and_batch_match_the_module(device, everything):
    model, path = everything
    network = tenon.Network(path, device)
    assert (network.output_names, network.dtype) == (["scores", "grown", "map", "overall"], torch.float32)
    kept = []
    for seed, (rows, batch_size) in enumerate([(50, 2), (50, 2), (0, 2), (60, 2), (900, 2), (3, 2), (70, 5), (80, 5)]):
        features, indices = random_sites(rows, batch_size=batch_size, seed=seed)
        kept.append((network(*on(device, features, indices), batch_size), model(features, indices, batch_size)))
    for got, expected in kept:
        assert_same(got, expected)


def test_inputs_in_other_forms_give_the_same(device, everything):
    network, (features, indices) = tenon.Network(everything[1], device), on(device, *random_sites(100))
    expected = everything[0](features.cpu(), indices.cpu(), 2)
    assert_same(network(features.double().T.contiguous().T, indices.long().T.contiguous().T), expected)
    assert_same(network(own.SparseConvTensor(features, indices, Everything.SHAPE, 2)), expected)


def test_points_go_through_the_stored_voxeliser(device, everything):
    network = tenon.Network(everything[1], device)
    for rows, offsets in [(300, None), (200, None), (900, None), (400, [0, 100, 100, 390]), (400, [0, 0, 300, 400])]:
        points, offsets = torch.randn(rows, 3), offsets and torch.tensor(offsets)
        expected = everything[0](
            *tenon.voxelize(points, batch_offsets=offsets, **VOXELS)[:2], 1 if offsets is None else 3
        )
        assert_same(network(points.to(device), batch_offsets=offsets), expected)


def test_fixed_capacities_give_a_status_where_the_default_grows(device, everything):
    network, spread = tenon.Network(everything[1], device), on(device, *random_sites(64, batch_size=1))
    with pytest.raises(tenon.Error, match="no capacities to fix yet"):
        network(*spread, fixed_capacities=True)
    # As many rows in one corner, which make few sites further down.
    corner = on(device, *random_sites(64, (4, 4, 4), 1))
    network(*corner)
    before = network.arena_bytes
    for larger in (spread, on(device, *random_sites(200, batch_size=1))):
        with pytest.raises(tenon.Error, match="capacity") as raised:
            network(*larger, fixed_capacities=True)
        assert raised.value.status == tenon.Status.CAPACITY_EXCEEDED
    assert_same(network(*corner, fixed_capacities=True), everything[0](*on("cpu", *corner), 1))
    assert network.arena_bytes == before > 0
    for fixed in (False, True):
        assert_same(network(*spread, fixed_capacities=fixed), everything[0](*on("cpu", *spread), 1))
    assert network.arena_bytes > before


def test_threads_and_streams_share_one_network(device, everything):
    network = tenon.Network(everything[1], device)
    frames = [random_sites(40 + 37 * seed % 300, seed=seed) for seed in range(24)]

    def run(frame):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return network(*on(device, *frame), 2)[0].cpu()

    with ThreadPoolExecutor(4) as pool:
        for got, frame in zip(pool.map(run, frames), frames, strict=True):
            assert_same(got, everything[0](*frame, 2)["scores"])


def test_rows_at_one_site_give_the_modules_result(device, everything):
    network, (features, indices) = tenon.Network(everything[1], device), random_sites(50)
    repeated = indices[[7, 0, 7, *range(47)]]
    for each in (repeated, indices, repeated, indices):
        assert_same(network(*on(device, features, each), 2), everything[0](features, each, 2))


def test_a_bad_frame_is_named_and_the_next_is_right(device, everything):
    network, (features, indices) = tenon.Network(everything[1], device), on(device, *random_sites(50))
    for _ in ("new", "warmed up"):
        for arguments, message in [
            ((features, indices + torch.tensor([0, 8, 0, 0], device=device)), "outside"),
            ((features, indices.long() + torch.tensor([0, 2**32, 0, 0], device=device)), "outside"),
            ((features[:, :2], indices), "features has 2 columns; the network takes 3"),
            ((features, indices[:, :3]), "indices has shape"),
        ]:
            with pytest.raises(tenon.Error, match=message):
                network(*arguments, 2)
        assert_same(network(features, indices), everything[0](features.cpu(), indices.cpu(), 2))
    with pytest.raises(tenon.Error, match="ascend from 0 to at most the 50 points"):
        network(features, batch_offsets=torch.tensor([0, 51]))


def test_a_stored_file_of_version_1_gives_its_stored_results(device):
    stored = load_file(FORMATS / "network-v1.safetensors")
    scores, grown, dense, overall = tenon.Network(STORED, device)(stored["points"].to(device))
    assert torch.equal(grown.indices.cpu(), stored["grown.indices"])
    for name, got in {"scores": scores, "grown": grown.features, "map": dense, "overall": overall}.items():
        assert_same(got, stored[name])


def tenon_run(*arguments):
    return subprocess.run(["tenon-run", *map(str, arguments)], capture_output=True, text=True)


def test_tenon_run_reads_a_cloud_however_it_is_saved(tmp_path):
    stored = load_file(FORMATS / "network-v1.safetensors")
    points = stored["points"].numpy()
    wider = np.hstack([points, points[:, :2]])
    points.tofile(tmp_path / "a.bin"), wider.tofile(tmp_path / "b.bin")
    np.save(tmp_path / "c.npy", np.asfortranarray(wider)), np.save(tmp_path / "d.npy", points.astype(">f8"))
    voxels = tenon.voxelize(stored["points"], **VOXELS)
    np.save(tmp_path / "e.npy", voxels.features), np.save(tmp_path / "i.npy", voxels.coordinates.long())
    for name, *more in [
        ["a.bin"],
        ["b.bin", "--columns", 5],
        ["c.npy"],
        ["d.npy"],
        ["e.npy", "--indices", tmp_path / "i.npy"],
    ]:
        done = tenon_run(STORED, tmp_path / name, "--out", tmp_path / name[0], "--layers", *more)
        assert done.returncode == 0 and "stem.1/SparseConv" in done.stdout, done.stderr
        assert_same(torch.from_numpy(np.load(tmp_path / name[0] / "map.npy")), stored["map"])
        assert np.array_equal(np.load(tmp_path / name[0] / "grown.indices.npy"), stored["grown.indices"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.bin", b"x" * 13, "set --columns"), ("a.npy", b"", "a.npy"), ("a.pcd", b"", "must be a .bin or a .npy")],
)
def test_tenon_run_names_a_bad_cloud_and_writes_nothing(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    done = tenon_run(STORED, tmp_path / name, "--out", tmp_path / "out")
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / "out").exists()
