"""The spatial index and the CPU's other routes to neighbours, against comparing everything."""

import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import tenon
import torch
from closeness import assert_close
from torch.nn import functional

CLOUDS = {
    "uniform": lambda n, d: torch.rand(n, d, dtype=torch.float64),
    "lattice": lambda n, d: torch.randint(7, (n, d)).double(),
    "thousandfold": lambda n, d: torch.randn(n, d, dtype=torch.float64) * 10 ** (4 * torch.rand(n, 1) - 2),
    "utm": lambda n, d: torch.rand(n, d, dtype=torch.float64) * 30 + torch.tensor([5e5, 5.4e6, 200])[:d],
    "repeats": lambda n, d: torch.randn(n, d, dtype=torch.float64) * (torch.rand(n, 1) < 0.3),
    "extremes": lambda n, d: torch.randn(n, d, dtype=torch.float64) * 10.0 ** torch.randint(-25, 25, (n, 1)),
}


def brute(queries, points, k, **options):
    """Columns of zeros change no distance, and keep `knn` from its tree."""
    return tenon.knn(functional.pad(queries, (0, 2)), functional.pad(points, (0, 2)), k, **options)


def assert_same(got, expected):
    assert torch.equal(got.indices, expected.indices)
    torch.testing.assert_close(got.distances, expected.distances, rtol=0, atol=0, equal_nan=True)


def finite_only(found):
    lost = ~found.distances.isfinite()
    return tenon.Neighbors(found.distances.masked_fill(lost, math.inf), found.indices.masked_fill(lost, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_trees_find_what_comparing_everything_finds(cloud, dtype):
    for count, dimensions, k in [(1, 3, 2), (17, 2, 1), (300, 3, 5), (4097, 2, 70), (9000, 3, 1), (9000, 3, 16)]:
        points, queries = (CLOUDS[cloud](n, dimensions).to(dtype) for n in (count, 200))
        queries[:20], queries[20:30] = queries[:20] * 1e6, points[-1]
        queries[30, 0], queries[31, 1], points[1::9, 0], points[2::50, 1] = math.nan, math.inf, math.nan, -math.inf
        expected, index = brute(queries, points, k), tenon.Index(points)
        assert_same(tenon.knn(queries, points, k), expected)
        assert_same(
            tenon.knn(queries, points, k, metric="sqeuclidean"), brute(queries, points, k, metric="sqeuclidean")
        )
        assert_same(index.knn(queries, k), finite_only(expected))

        radius, every = expected.distances[32:, 0].median().item() * 2, brute(queries, points, count)
        inside = every.distances <= radius
        offsets, indices, distances = index.within(queries, radius)
        assert offsets.tolist() == [0, *inside.sum(1).cumsum(0).tolist()]
        assert torch.equal(indices, every.indices[inside]) and torch.equal(distances, every.distances[inside])
        assert torch.equal(
            index.knn(queries, k, radius).indices, expected.indices.where(expected.distances <= radius, -1)
        )


def test_a_gpu_gives_the_same_bits_and_can_be_captured(cuda):
    clouds, queries = ([CLOUDS["repeats"](n, 3).float() for n in sizes] for sizes in [(5000, 0, 70), (90, 5, 0)])
    on_cpu, on_gpu = tenon.Index(clouds), tenon.Index([cloud.to(cuda) for cloud in clouds])
    moved = [cloud.to(cuda) for cloud in queries]
    assert on_gpu.remove([0] * 3, [1] * 3) == on_cpu.remove([0] * 3, [1] * 3) and len(on_gpu) == len(on_cpu)
    for got, expected in [
        (on_gpu.knn(moved, 40), on_cpu.knn(queries, 40)),
        (on_gpu.within(moved, 0.5), on_cpu.within(queries, 0.5)),
    ]:
        assert all(torch.equal(a.cpu(), b) for a, b in zip(got, expected, strict=True))

    points, graph = torch.zeros(5000, 3, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = tenon.Index(points).knn(moved[0], 3)
    points.copy_(clouds[0])
    graph.replay()
    assert torch.equal(found.indices.cpu(), brute(queries[0], clouds[0], 3).indices)


def test_a_real_scan_against_scipy(data):
    spatial = pytest.importorskip("scipy.spatial")
    scan = numpy.fromfile(data("clouds/pcl_room_scan1.bin"), "f4").reshape(-1, 3).astype("f8") + numpy.array(
        [5e5, 5.4e6, 0]
    )
    expected = spatial.cKDTree(scan).query(scan[::5] + 0.01, 8)[0]
    assert_close(tenon.Index(scan).knn(scan[::5] + 0.01, 8).distances, torch.from_numpy(expected))


def test_copies_of_one_point_do_not_make_a_search_quadratic():
    points = torch.zeros(400_000, 3)
    for queries in (points, points + 1):
        assert torch.equal(tenon.Index(points).knn(queries, 3).indices, torch.arange(3).expand(400_000, 3))


def test_a_map_that_moves():
    index, everything = tenon.Index(torch.empty(0, 3)), torch.empty(0, 3)
    for step in range(40):
        centre = torch.tensor([step / 2, 0, 0])
        scan = (torch.randn(int(torch.randint(400, ())), 3) * 3).round() / 2 + centre
        index.add(scan)
        everything = torch.cat([everything, scan])
        reach, outside = (3, True) if step % 3 else (1, False)
        goes = (((everything - centre).abs() <= reach).all(1) != outside) & everything.isfinite().all(1)
        assert index.remove(centre - reach, centre + reach, outside=outside) == goes.sum()
        everything[goes] = math.nan
        queries = torch.randn(50, 3).round() + centre
        found = index.knn(queries, 6)
        assert_same(found, finite_only(brute(queries, everything, 6)))
        assert len(index) == everything.isfinite().all(1).sum()
    ids = torch.arange(-1, len(everything) + 1)
    torch.testing.assert_close(
        index.points(ids), functional.pad(everything, (0, 0, 1, 1), value=math.nan), equal_nan=True
    )


def test_batches_of_clouds_of_different_sizes():
    clouds, queries = ([torch.randn(n, 3) for n in sizes] for sizes in [(500, 0, 3, 130), (100, 5, 150, 0)])
    padded = [torch.nn.utils.rnn.pad_sequence(side, True) for side in (queries, clouds)]
    counts = {
        name: torch.tensor(list(map(len, side))) for name, side in [("query_count", queries), ("point_count", clouds)]
    }
    index = tenon.Index(clouds)
    found = index.knn(queries, 4)
    for other in (tenon.knn(*padded, 4, **counts), brute(*padded, 4, **counts)):
        assert_same(found, other)
    for entry, (own, cloud) in enumerate(zip(queries, clouds, strict=True)):
        assert torch.equal(found.indices[entry, : len(own)], brute(own, cloud, 4).indices)
        assert (found.indices[entry, len(own) :] == -1).all()
    assert index.within(queries, math.inf).offsets[::150].tolist() == [0, 50_000, 50_000, 50_450, 50_450]
    assert torch.equal(index.points(found.indices)[3:, 0].isnan(), torch.ones(1, 4, 3, dtype=torch.bool))
    assert index.remove([-math.inf] * 3, [math.inf] * 3, cloud=2) == 3 and len(index) == 630


def test_threads_query_while_points_come_and_go():
    points = torch.rand(3000, 2)
    index, expected = tenon.Index(points), brute(points[:300], points, 3)

    def work(turn):
        if turn % 4:
            return assert_same(index.knn(points[:300], 3), expected)
        index.add(torch.rand(5000, 2) + 9)
        return index.remove([8, 8], [9.9, 11])

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(work, range(80))))


def test_refusals():
    index, queries = tenon.Index(torch.rand(5, 3)), torch.rand(2, 3)
    for call, message in [
        (lambda: tenon.Index(torch.rand(5, 4)), r"\[N, 2 or 3\]"),
        (lambda: tenon.Index(queries.half()), "float32 or float64"),
        (lambda: index.knn(queries.double(), 1), "must be float32, like the index"),
        (lambda: index.add(queries[:, :2]), r"must be \[2, 3\]"),
        (lambda: index.knn(queries, -1), "k is -1"),
        (lambda: index.knn(queries, 2**60), "limit"),
        (lambda: index.within(queries, math.nan), "radius is NaN"),
        (lambda: index.remove([0, 0], [1, 1]), "3 coordinates"),
        (lambda: index.remove([0, 0, 2], [1, 1, 1]), "cannot pass upper"),
        (lambda: tenon.knn(queries[None], queries[None], 1, point_count=torch.tensor([1, 2])), "for each batch entry"),
    ]:
        with pytest.raises(tenon.Error, match=message):
            call()
    assert len(index) == 5


@pytest.mark.parametrize(("queries", "count", "width"), [(3, 6000, 40), (200, 9000, 3), (70, 100, 5)])
def test_thousands_of_neighbours(device, queries, count, width):
    a, b = (torch.randint(9, (rows, width), device=device).float() for rows in (queries, count))
    got, expected = (
        tenon.knn(a, b, 4000),
        torch.cdist(a.double(), b.double(), 2, "donot_use_mm_for_euclid_dist").sort(stable=True),
    )
    assert torch.equal(got.indices[:, :count], expected.indices[:, :4000]) and (got.indices[:, count:] == -1).all()
    assert_close(got.distances[:, :count], expected.values[:, :4000])


@pytest.mark.parametrize(("rows", "columns"), [(2, 5), (90, 2000)])
def test_uint8_descriptors_are_exact(rows, columns):
    a, b = (torch.randint(256, (n, 128), dtype=torch.uint8) for n in (rows, columns))
    a[0], b[0] = 0, 255
    squares = (a[:, None].int() - b.int()).square().sum(2)
    assert torch.equal(tenon.cdist(a, b, metric="sqeuclidean"), squares.float())
    assert torch.equal(tenon.knn(a, b, 5).indices, squares.sort(stable=True).indices[:, :5])
    assert torch.equal(
        tenon.match(a, b, metric="euclidean").distances, squares.sort().values[:, :2].double().sqrt().float()
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "hamming"])
def test_a_window_survives_stray_positions(metric):
    a, b = (torch.randint(256, (n, 32), dtype=torch.uint8) for n in (700, 900))
    here, there = (torch.randint(100, (n, 2)).float() for n in (700, 900))
    here[:3, 0] = there[3:6, 1] = torch.tensor([math.nan, math.inf, 1e30])
    matrix = tenon.cdist(a, b, metric=metric).masked_fill(~((here[:, None] - there).abs() <= 4).all(2), math.inf)
    best = matrix.min(1)
    expected = best.indices.where(best.values.isfinite() & (matrix.argmin(0)[best.indices] == torch.arange(700)), -1)
    assert torch.equal(tenon.match(a, b, metric=metric, mutual=True, window=(here, there, 4)).matches, expected)


def peak_bytes(work):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        results = work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    return held.max().item(), sum(x.nbytes for x in results if isinstance(x, torch.Tensor))


def test_memory_stays_near_that_of_the_inputs_and_results(one_thread):
    one, many, small, scan = (
        torch.randn(2000, 1, 64),
        torch.randn(2000, 16, 64),
        torch.randn(2000, 32, 3),
        torch.rand(50_000, 4),
    )
    for work, inputs in [
        (lambda: [tenon.cdist(one, many)], 0),
        (lambda: tenon.knn(small, small, 4), small.nbytes),
        (lambda: tenon.voxelize(scan, [0.1] * 3, [0, 0, 0, 1, 1, 1], max_points=35), scan.nbytes),
    ]:
        peak, results = peak_bytes(work)
        assert results <= peak < 3 * (inputs + results)


def test_the_example_aligns_a_scan(tmp_path):
    printed = subprocess.check_output(["scan_match"], cwd=tmp_path, text=True)
    error = float(printed.split("points are within ")[1].split()[0])
    assert error < 1e-3 and (tmp_path / "scan_match.png").stat().st_size > 10_000


def test_a_limit_includes_the_float32_that_it_rounds_to():
    points, origin = torch.tensor([[0.1, 0.0]]), torch.zeros(1, 2)
    index = tenon.Index(points)
    assert index.within(origin, 0.1).indices.tolist() == index.knn(origin, 1, 0.1).indices[0].tolist() == [0]
    assert tenon.match(origin, points, max_distance=0.1).matches.tolist() == [0]
    assert index.remove([0, 0], [0.1, 0.1]) == 1


@pytest.mark.parametrize("k", [3, 70])
@pytest.mark.parametrize("finite", [0, 2, 300])
def test_the_tree_ranks_what_is_not_finite_as_a_scan_does(k, finite):
    values = torch.tensor([math.nan, math.nan, math.inf, -math.inf, 1.0, 3e38])
    points, queries = values[torch.randint(4, (400, 3))], torch.rand(300, 3)
    points[torch.randperm(400)[:finite]] = torch.rand(finite, 3)
    queries[::3] = values[torch.randint(6, (100, 3))]
    assert torch.equal(tenon.knn(queries, points, k).indices, brute(queries, points, k).indices)


def test_numpys_views_and_plain_counts_serve_and_none_does_not():
    records = numpy.zeros(50, [("xyz", "f4", 3), ("ring", "u2")])
    records["xyz"] = torch.rand(50, 3).numpy()
    index = tenon.Index(records["xyz"][::-1], 40)
    found = index.knn(records["xyz"][::-1][:40], 1).indices[:, 0]
    assert len(index) == 40 and found.tolist() == list(range(40))
    assert index.points(found.int().numpy()).tolist() == records["xyz"][::-1][:40].tolist()
    for search in (index.knn, index.within):
        with pytest.raises(TypeError, match="NoneType"):
            search(torch.rand(2, 3), None)
