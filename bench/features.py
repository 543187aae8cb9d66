"""``tenon.features`` against PyTorch. It needs the images in TENON_DATA, and trained weights there or from tests."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import torch
from measure import Run, wall_times
from plain_aliked import extract
from plain_lightglue import match, peer
from tables import Row, Table
from tenon.features import Aliked, LightGlue

FOLDER = Path(os.environ.get("TENON_DATA", "../shared/data"), "aliked")


def trained(name: str) -> Path:
    return FOLDER / name if (FOLDER / name).exists() else Path(__file__).parents[1] / ".deps/test-weights" / name


def rows(run: Run) -> Iterator[Row]:
    extractor, matcher, table = trained("aliked-n16.pth"), trained("aliked_lightglue.pth"), Table("Features, wall time")
    images = [torch.tensor(cv2.imread(str(FOLDER / f"images/tum_{side}.png"))).flip(2) for side in "ab"]
    ours = partial(Aliked(extractor), images[0])
    theirs = partial(extract, torch.load(extractor, "cpu"), images[0].permute(2, 0, 1) / 255)
    run.check("ALIKED", ours().descriptors, theirs()["descriptors"], 1e-4)
    times = wall_times(ours, theirs)
    yield Row(table, "ALIKED-n16, 640 by 480", times[0], {"PyTorch": times[1]})
    for count, adaptive in [(1024, False), (2048, False), (1024, True)]:
        sides = list(map(Aliked(extractor, top_k=count), images))
        plain = [
            {"keypoints": x.keypoints, "descriptors": x.descriptors, "image_size": torch.tensor(x.image_size)}
            for x in sides
        ]
        own = partial(LightGlue(matcher, adaptive=adaptive), *sides)
        other = partial(match, peer(torch.load(matcher, "cpu"), adaptive), *plain)
        name = f"LightGlue, {count:,} keypoints, {'adaptive' if adaptive else 'full depth'}"
        run.check(name, own().pairs, other()[0].double(), 0)
        times = wall_times(own, other)
        yield Row(table, name, times[0], {"PyTorch": times[1]})
