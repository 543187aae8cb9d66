"""Trees that are grown, merged or adopted, against ocnn's."""

import ocnn
import pytest
import tenon.ocnn as own
import torch
from closeness import assert_close
from test_octree import DEPTH, built, cloud, rows


def assert_same_nodes(ours, theirs):
    assert ours.nnum.tolist() == theirs.nnum.tolist() and ours.nnum_nempty.tolist() == theirs.nnum_nempty.tolist()
    for depth in range(1, theirs.depth + 1):
        for name in ("keys", "children", "neighs"):
            assert torch.equal(getattr(ours, name)[depth].cpu().long(), getattr(theirs, name)[depth].long())


def test_a_decoder_grows_the_same_tree(device):
    ours, theirs = own.Octree(4, 2, 2, device), ocnn.octree.Octree(4, 2, 2)
    for depth in range(3):
        ours.octree_grow_full(depth), theirs.octree_grow_full(depth)
    for depth in range(2, 5):
        split = torch.randint(2, (int(theirs.nnum[depth]),))
        ours.octree_split(split.to(device), depth), theirs.octree_split(split, depth)
        if depth < 4:
            ours.octree_grow(depth + 1), theirs.octree_grow(depth + 1)
    assert_same_nodes(ours, theirs)
    data, layer = rows(theirs, 4, False), own.OctreeConv(6, 4, stride=2)
    expected = layer(data, theirs, 4)
    assert_close(layer.to(device)(data.to(device), ours, 4), expected)
    with pytest.raises(ValueError, match=r"split is \[3\]; depth 3 has"):
        ours.octree_split(torch.ones(3), 3)


def test_merged_trees_are_searched_as_ocnns(device):
    clouds = [cloud(1) for _ in range(3)]
    ours = own.merge_octrees([built(own.Octree, points.to(device)) for points in clouds])
    theirs = ocnn.octree.merge_octrees([built(ocnn.octree.Octree, points) for points in clouds])
    theirs.construct_all_neigh()
    assert_same_nodes(ours, theirs)
    assert ours.batch_nnum_nempty.tolist() == theirs.batch_nnum_nempty.tolist()
    assert_close(ours.get_input_feature("NDF"), theirs.get_input_feature("NDF"))
    cells = torch.cat([torch.randint(16, (400, 3)), torch.randint(3, (400, 1))], 1)
    assert ours.search_xyzb(cells.to(device), 4).tolist() == theirs.search_xyzb(cells, 4).tolist()


@pytest.mark.parametrize("base", [own.Octree, ocnn.octree.Octree])
def test_a_subclass_of_either_tree_adopts_tenons(base):
    octree, layer = built(own.Octree, cloud()), own.OctreeConv(6, 4, nempty=True)
    adopter = type("Adopter", (base,), {})(DEPTH, 2)
    vars(adopter).update(vars(octree))
    data = rows(octree, DEPTH, True)
    assert torch.equal(adopter.batch_id(DEPTH, True), octree.batch_id(DEPTH, True))
    assert torch.equal(layer(data, adopter, DEPTH), layer(data, octree, DEPTH))


def test_assigned_children_take_effect():
    octree = built(own.Octree, cloud())
    children, keys = list(octree.children), octree.key(DEPTH, True)
    children[DEPTH][children[DEPTH] >= 10] = -1
    octree.children = children
    assert torch.equal(octree.key(DEPTH, True), keys[:10])


def test_only_a_split_that_changes_nodes_drops_what_is_below():
    octree = built(own.Octree, cloud())
    counts, points = octree.nnum.tolist(), octree.to_points().points
    octree.octree_grow_full(1), octree.octree_split(octree.nempty_mask(3), 3)
    assert octree.nnum.tolist() == counts and torch.equal(octree.to_points().points, points)
    octree.octree_split(octree.nempty_mask(DEPTH).roll(1), DEPTH)
    assert torch.equal(octree.to_points(False).points, torch.stack(octree.xyzb(DEPTH, True)[:3], 1) + 0.5)
    octree.octree_split(octree.nempty_mask(3).roll(1), 3)
    assert octree.nnum.tolist() == [*counts[:4], 0, 0]
