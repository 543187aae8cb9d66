"""``tenon.features`` against PyTorch. It needs the images in TENON_DATA, and trained weights there or from tests."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import torch
from measure import DTYPES, Run, wall_times
from plain_aliked import extract
from plain_lightglue import match, peer
from tables import Row, Table
from tenon.features import Aliked, LightGlue
from torch import Tensor

FOLDER = Path(os.environ.get("TENON_DATA", "../shared/data"), "aliked")
TABLE = Table("Features, wall time")


def trained(name: str) -> Path:
    return FOLDER / name if (FOLDER / name).exists() else Path(__file__).parents[1] / ".deps/test-weights" / name


def expect_share(name: str, is_found: Tensor, run: Run) -> None:
    if (share := is_found.float().mean().item()) < (0.97 if run.precision == "fp16" else 0.99):
        raise RuntimeError(f"{name}: only {share:.1%} of PyTorch's were found")


def extraction(run: Run, path: Path, image: Tensor) -> Row:
    ours = partial(Aliked(path, run.device, DTYPES[run.precision]), image)
    theirs = partial(extract, torch.load(path, run.device), image.permute(2, 0, 1) / 255)
    found, expected = ours().keypoints, theirs()["keypoints"]
    expect_share("ALIKED's keypoints", torch.cdist(expected.double(), found.double()).amin(1) < 0.5, run)
    times = wall_times(ours, theirs)
    return Row(TABLE, "ALIKED-n16, 640 by 480", times[0], {"PyTorch": times[1]})


def rows(run: Run) -> Iterator[Row]:
    """PyTorch's ALIKED is always float32, and in float16 its LightGlue runs under autocast."""
    extractor, matcher, dtype = trained("aliked-n16.pth"), trained("aliked_lightglue.pth"), DTYPES[run.precision]
    images = [torch.tensor(cv2.imread(str(FOLDER / f"images/tum_{side}.png"))).flip(2).to(run.device) for side in "ab"]
    yield extraction(run, extractor, images[0])
    for count, adaptive in [(1024, False), (2048, False), (1024, True)]:
        find, own = (
            Aliked(extractor, run.device, dtype, top_k=count),
            LightGlue(matcher, run.device, dtype, adaptive=adaptive),
        )
        sides, size = list(map(find, images)), torch.tensor([640, 480], device=run.device)
        plain = [{"keypoints": x.keypoints, "descriptors": x.descriptors, "image_size": size} for x in sides]
        model = peer(torch.load(matcher, "cpu"), adaptive, mp=dtype == torch.float16).to(run.device)
        name, other = (
            f"LightGlue, {count:,} keypoints, {'adaptive' if adaptive else 'full depth'}",
            partial(match, model, *plain),
        )
        expect_share(name, (other()[0][:, None] == own(*sides).pairs).all(2).any(1), run)
        times = wall_times(partial(own, *sides), other)
        yield Row(TABLE, name, times[0], {"PyTorch": times[1]})
    yield Row(
        Table("Two images to matches, wall time"),
        "640 by 480, 1,024 keypoints, adaptive",
        wall_times(lambda: own(*map(find, images)))[0],
        {},
    )
