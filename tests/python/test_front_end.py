"""The compatibility headers, and examples-cpp/aliked_match."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch
from plain_aliked import extract, random_weights
from safetensors.torch import load_file, save_file


@pytest.fixture
def aliked_match(device, tmp_path):
    if shutil.which("aliked_match") is None:
        pytest.skip("aliked_match needs libpng and libturbojpeg")

    def run(*files):
        options = ["--device", device.type.replace("cuda", "gpu"), "--features", "features", "--picture", "matches.png"]
        return subprocess.run(
            ["aliked_match", *(Path(file).absolute() for file in files), *options],
            cwd=tmp_path,
            text=True,
            capture_output=True,
        )

    return run


def partners(got, expected, side=""):
    """Each expected keypoint's row in `got`, once nearly all have been found there."""
    got = {name: x.cpu() for name, x in got.items() if isinstance(x, torch.Tensor)}
    distances, rows = torch.cdist(expected[f"{side}keypoints"].double(), got[f"{side}keypoints"].double()).min(1)
    same = distances < 0.01
    for name in ("descriptors", "scores"):
        same &= (got[side + name][rows] - expected[side + name]).abs().view(len(rows), -1).amax(1) < 1e-4
    assert same.float().mean() >= 0.995 and len(got[f"{side}scores"]) <= 1.005 * len(rows)
    return rows


def test_a_program_on_the_compatibility_headers(device, front_end_files):
    program, arguments = Path(shutil.which("front_end")), [device.type.replace("cuda", "gpu"), front_end_files]
    beside_torchvision = (
        "import ctypes, os, sys, torchvision;"
        "sys.exit(ctypes.CDLL(sys.argv[1]).main(4, (ctypes.c_char_p * 4)(*map(os.fsencode, sys.argv[1:]))))"
    )
    module = program.with_name("libfront_end_module.so")
    for command in (
        [program, *arguments],
        [sys.executable, "-c", beside_torchvision, module, *arguments, "with-torchvision"],
    ):
        done = subprocess.run(command, text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("pair", ["tum", "graf"])
def test_the_golden_features_and_matches_are_found(aliked_match, data, tmp_path, pair):
    golden = load_file(data(f"aliked/golden/{pair}_features.safetensors"))
    done = aliked_match(
        data("aliked/aliked-n16.safetensors"), *(data(f"aliked/images/{pair}_{side}.png") for side in "ab")
    )
    got = load_file(tmp_path / "features")
    assert f"keypoints: {len(got['a.scores'])} {len(got['b.scores'])}\nmatches: {len(got['matches'])}\n" in done.stdout
    assert re.findall(r"(?m)^(\D+?) +[\d.]+ ms", done.stdout) == [
        "encoder",
        "scores",
        "keypoints",
        "descriptors",
        "one image",
        "matching",
    ]
    assert 20 < float(re.search(r"(\S+) MiB at the peak", done.stdout)[1]) < 400
    expected = torch.stack(
        [partners(got, golden, side)[rows] for side, rows in zip(("a.", "b."), golden["matches"].T, strict=True)], 1
    )
    assert got["matches"].tolist() == sorted(expected.tolist())


def test_grey_jpeg_and_colour_png_match_the_plain_network(aliked_match, tmp_path):
    weights = random_weights()
    save_file(weights, tmp_path / "weights")
    cv2.imwrite(tmp_path / "a.jpg", torch.randint(256, (75, 130), dtype=torch.uint8).numpy())
    cv2.imwrite(tmp_path / "b.png", torch.randint(256, (90, 61, 3), dtype=torch.uint8).numpy())
    assert aliked_match(tmp_path / "weights", tmp_path / "a.jpg", tmp_path / "b.png").stderr == ""
    got = load_file(tmp_path / "features")
    for name in ("a.jpg", "b.png"):
        expected = extract(weights, torch.from_numpy(cv2.imread(tmp_path / name)).permute(2, 0, 1).flip(0) / 255)
        partners({key: got[name[:2] + key] for key in expected}, expected)
    assert cv2.imread(tmp_path / "matches.png").shape == (90, 191, 3)


@pytest.mark.parametrize("extension", [".png", ".jpg"])
def test_a_black_frame_works_and_a_broken_file_is_named(aliked_match, tmp_path, extension):
    save_file(random_weights(), tmp_path / "weights")
    image = tmp_path / f"black{extension}"
    cv2.imwrite(image, torch.zeros(64, 64, dtype=torch.uint8).numpy())
    whole = image.read_bytes()
    for content in (b"", b"text", whole[:40], whole[:-25]):
        image.write_bytes(content)
        done = aliked_match(tmp_path / "weights", image, image)
        assert done.returncode == 1 and f"{image} is not a usable PNG or JPEG" in done.stderr
        assert not (tmp_path / "features").exists()
    image.write_bytes(whole)
    assert aliked_match(tmp_path / "weights", image, image).returncode == 0
