from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tern.data.hold_out import find_clusters, hold_out
from tests.support import collection_of


def divided(collection, digests=None):
    """Each image's split, and how many lost their cluster."""
    clusters, parted = find_clusters(collection, np.zeros(len(collection), int) if digests is None else digests, 0.1)
    return [image.split for image in hold_out(collection, 0.1, 0.1, clusters).images], parted


def test_an_image_keeps_its_split_when_others_are_added():
    collection = collection_of([[f"text {number}"] for number in range(1000)])
    splits, _ = divided(collection)
    assert all(70 < splits.count(name) < 130 for name in ("val", "test"))
    assert divided(collection.head(500))[0] == splits[:500]


def test_equal_texts_groups_and_copies_stay_together():
    collection = collection_of([[f"Text {n // 2}" if n % 2 else f"text  {n // 2}"] for n in range(600)])
    images = (
        replace(image, group=str(n // 6) if n % 6 in (1, 2) else None) for n, image in enumerate(collection.images)
    )
    digests = np.array([n // 6 + 1 if n % 6 in (3, 4) else 0 for n in range(600)])
    splits, parted = divided(replace(collection, images=tuple(images)), digests)
    assert {len(set(splits[start : start + 6])) for start in range(0, 600, 6)} == {1}
    assert (set(splits), parted) == ({"train", "val", "test"}, 0)


def test_a_query_that_links_everything_gives_way_to_the_groups():
    collection = collection_of([["shoes"]] * 600)
    images = tuple(replace(image, group=str(n // 3)) for n, image in enumerate(collection.images))
    splits, parted = divided(replace(collection, images=images))
    assert {len(set(splits[start : start + 3])) for start in range(0, 600, 3)} == {1}
    assert parted == 600
    assert all(30 < splits.count(name) < 100 for name in ("val", "test"))


@pytest.mark.parametrize("count", range(3, 14))
@pytest.mark.parametrize("seed", range(5))
def test_little_data_still_fills_every_split_that_it_can(count, seed):
    collection = collection_of([[str(n)] for n in range(count)], ids=[f"{seed}-{n}" for n in range(count)])
    sizes = Counter(divided(collection)[0])
    assert sizes["train"] >= 2
    assert sizes["val"] >= 1
    assert (sizes["test"] >= 1) == (count > 3)


def test_a_photo_without_a_text_gets_no_split():
    assert divided(collection_of([["a"], ["b"], [], ["c"], ["d"]]))[0][2] is None
