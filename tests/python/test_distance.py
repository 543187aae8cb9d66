import inspect
import math

import cv2
import pytest
import tenon
import torch
from closeness import assert_close
from safetensors.torch import load_file

POWERS = [0, 0.5, 1, 2, 3, math.inf]


def exact(a, b, p=2.0):
    return torch.cdist(a.cpu().double(), b.cpu().double(), p, "donot_use_mm_for_euclid_dist")


def test_the_signature_is_torchs():
    ours, theirs = (list(inspect.signature(package.cdist).parameters.values()) for package in (tenon, torch))
    assert [(p.name, p.default) for p in ours[:4]] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("p", POWERS)
def test_values_and_gradients_match_torch_in_float64(device, dtype, p):
    a, b = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in [(2, 1, 25, 9), (3, 70, 9)])
    wide = [x.detach().cpu().double().requires_grad_() for x in (a, b)]
    got, expected, incoming = tenon.cdist(a, b, p), exact(*wide, p), torch.randn(2, 3, 25, 70).to(dtype)
    assert got.dtype == dtype
    assert_close(got, expected)
    pairs = zip(
        torch.autograd.grad(got, (a, b), incoming.to(device)),
        torch.autograd.grad(expected, wide, incoming.double()),
        strict=True,
    )
    for gradient, reference in pairs:
        assert_close(gradient, reference)


@pytest.mark.parametrize(("metric", "p"), [("minkowski", 1.7), ("sqeuclidean", 2), ("cosine", 2)])
def test_gradcheck(device, metric, p):
    a, b = (torch.randn(rows, 5, dtype=torch.float64, device=device, requires_grad=True) for rows in (4, 3))
    assert torch.autograd.gradcheck(lambda a, b: tenon.cdist(a, b, p, metric=metric), (a, b))


def test_opcheck_and_autocast(device):
    a, b = torch.randn(2, 7, 5, device=device), torch.randn(6, 5, device=device)
    torch.library.opcheck(torch.ops.tenon.knn.default, (a, b, 3))
    torch.library.opcheck(
        torch.ops.tenon.match.default, (a[0], b, 2.0, "cosine", 0.8, True, None, None, None, 0.0, None, None)
    )
    torch.library.opcheck(torch.ops.tenon.cdist.default, (a.requires_grad_(), b.requires_grad_()))
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(tenon.cdist(a.bfloat16(), b), tenon.cdist(a.bfloat16().float(), b))


def test_a_second_derivative_fails_clearly():
    a = torch.randn(4, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(tenon.cdist(a, torch.randn(2, 3)).sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="the gradient of cdist has no gradient"):
        gradient.sum().backward()


def test_points_far_from_the_origin_have_the_right_neighbours(device):
    points = (torch.rand(1000, 3) * 10 + 1000).to(device)
    expected = exact(points, points).topk(2, largest=False).indices
    assert torch.equal(tenon.knn(points, points, 2).indices.cpu(), expected)
    assert torch.equal(tenon.cdist(points, points).topk(2, largest=False).indices.cpu(), expected)


def test_what_torch_gets_wrong(device):
    def distance(a, b, p=2.0, dtype=torch.float32):
        return tenon.cdist(*(torch.tensor([row], device=device, dtype=dtype) for row in (a, b)), p).item()

    assert distance([512695], [512804]) == pytest.approx(109, rel=2e-7)
    assert distance([300], [301], dtype=torch.float16) == 1
    assert math.isnan(distance([math.nan, 5], [0, 0], math.inf))
    assert distance([3, 3], [0, 0], 100) == pytest.approx(3 * 2**0.01, rel=2e-5)
    rows = 100 * torch.randn(300, 128, device=device)
    assert not tenon.cdist(rows, rows).diagonal().any()


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("p", POWERS)
def test_identical_rows_have_gradient_zero(device, p, width):
    rows = torch.randn(1, width, device=device).repeat(102, 1).requires_grad_()
    tenon.cdist(rows, rows, p).sum().backward()
    assert torch.equal(rows.grad, torch.zeros_like(rows))


def test_too_few_descriptors(device):
    some, one, none = (torch.randn(rows, 8, device=device) for rows in (3, 1, 0))
    assert tenon.match(some, none, mutual=True).matches.tolist() == [-1] * 3
    assert tenon.match(none, some, mutual=True).pairs().shape == (0, 2)
    distances, indices = tenon.knn(some, one, 2)
    assert indices.tolist() == [[0, -1]] * 3 and distances[:, 1].tolist() == [math.inf] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("metric", "p"), [("minkowski", 3), ("cosine", 2)])
def test_knn_broadcasts_and_agrees_with_the_matrix(device, dtype, metric, p):
    queries, points = (torch.randn(shape, device=device, dtype=dtype) for shape in [(2, 1, 70, 20), (3, 900, 20)])
    distances, indices = tenon.knn(queries, points, 100, p, metric=metric)
    expected = tenon.cdist(queries, points, p, metric=metric).sort(stable=True)
    assert torch.equal(distances, expected.values[..., :100]) and torch.equal(indices, expected.indices[..., :100])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("metric", "p"), [("minkowski", 2), ("minkowski", math.inf), ("sqeuclidean", 2), ("cosine", 2)]
)
def test_knn_has_the_gradient_of_the_sorted_matrix(device, dtype, metric, p):
    a, b = (torch.randn(shape).to(device, dtype) for shape in [(2, 1, 9, 3), (3, 7, 3)])
    a[..., 8, :] = b[..., 5:, :] = math.nan
    counts = {name: torch.tensor([n], device=device) for name, n in [("query_count", 8), ("point_count", 5)]}
    a, b, incoming = a.requires_grad_(), b.requires_grad_(), torch.randn(2, 3, 9, 6).to(device, dtype)
    found = tenon.knn(a, b, 6, p, metric=metric, **counts)
    matrix = tenon.cdist(a[..., :8, :].double(), b[..., :5, :].double(), p, metric=metric)
    expected = torch.autograd.grad(
        matrix.gather(-1, found.indices[..., :8, :5]), (a, b), incoming[..., :8, :5].double()
    )
    for gradient, reference in zip(torch.autograd.grad(found.distances, (a, b), incoming), expected, strict=True):
        assert_close(gradient, reference.double())


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize(("rows", "columns", "width"), [(1, 16, 64), (4, 4, 3), (3, 5, 0), (2, 300, 1030)])
def test_many_small_matrices(device, p, rows, columns, width):
    a, b = torch.randn(70, 1, rows, width, device=device), torch.randn(2, width, columns, device=device).mT
    a[3, 0, 0], a[4] = b[0, 0], 1e25 * a[4]
    got, expected = tenon.cdist(a, b, p), exact(a, b, p)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=2e-5, atol=0)


def test_a_window_counts_and_p_limit_the_candidates(device):
    a, b, positions_a, positions_b = (torch.rand(shape) for shape in [(40, 6), (50, 6), (40, 2), (50, 2)])
    counts = [torch.tensor([count], dtype=torch.int32, device=device) for count in (30, 45)]
    within = exact(a, b, 1)[:30, :45]
    found = tenon.knn(a.to(device), b.to(device), 1, 1, query_count=counts[0], point_count=counts[1])
    assert torch.equal(found.indices[:30, 0].cpu(), within.argmin(1))
    best = within.masked_fill(exact(positions_a, positions_b, math.inf)[:30, :45] > 0.1, math.inf).min(1)
    expected = best.indices.masked_fill(best.values.isinf(), -1).tolist()
    window = positions_a.to(device), positions_b.to(device), 0.1
    got = tenon.match(a.to(device), b.to(device), p=1, window=window, count_a=counts[0], count_b=counts[1])
    assert got.matches.tolist() == expected + [-1] * 10 and -1 in expected and max(expected) >= 0


def test_no_argument_is_silently_ignored():
    a = torch.randn(3, 3)
    with pytest.raises(RuntimeError, match="p is 1, but only the minkowski metric takes one"):
        tenon.cdist(a, a, 1, metric="euclidean")
    with pytest.raises(ValueError, match="ratio is 0"):
        tenon.match(a, a, ratio=0)


@pytest.mark.parametrize(("pair", "counts"), [("tum", (173, 109)), ("graf", (115, 135))])
def test_reproduces_alikeds_matches(device, data, pair, counts):
    golden = load_file(data(f"aliked/golden/{pair}_features.safetensors"), device=str(device))
    a, b = golden["a.descriptors"], golden["b.descriptors"]
    for metric in ("euclidean", "cosine"):
        assert torch.equal(tenon.match(a, b, metric=metric, mutual=True).pairs(), golden["matches"])
    similar, distinct = (
        tenon.match(a, b, metric="cosine", mutual=True, max_distance=0.25),
        tenon.match(a, b, mutual=True, ratio=0.8),
    )
    assert (len(similar.pairs()), len(distinct.pairs())) == counts


@pytest.mark.parametrize("pair", ["tum", "graf"])
def test_agrees_with_opencv_on_orb(device, data, pair):
    images = (cv2.imread(str(data(f"aliked/images/{pair}_{side}.png")), cv2.IMREAD_GRAYSCALE) for side in "ab")
    a, b = (cv2.ORB_create(2000).detectAndCompute(image, None)[1] for image in images)
    theirs = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(a, b, 2)
    ours = tenon.match(torch.tensor(a, device=device), torch.tensor(b, device=device), ratio=0.8)
    assert ours.distances.tolist() == [[best.distance, second.distance] for best, second in theirs]
    expected = [best.trainIdx if best.distance < 0.8 * second.distance else -1 for best, second in theirs]
    assert ours.matches.tolist() == expected and max(expected) >= 0


@pytest.mark.parametrize("p", [1, 2])
def test_gpu_more_than_2_to_the_31_results(cuda, p):
    a, b = torch.randn(2, 50_000, 8, device=cuda)
    got = tenon.cdist(a, b, p)
    for rows in (slice(0, 40), slice(-40, None)):
        assert_close(got[rows], exact(a[rows], b, p))


def test_gpu_backward_needs_little_workspace(cuda):
    a, b = (torch.randn(16384, 128, device=cuda, requires_grad=True) for _ in range(2))
    distances, incoming = tenon.cdist(a, b, 1), torch.randn(16384, 16384, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    distances.backward(incoming)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20
    assert_close(a.grad[-3:], (incoming[-3:, :, None].double() * (a[-3:, None] - b).sign()).sum(1))
