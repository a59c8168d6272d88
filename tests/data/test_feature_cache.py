import os

import pytest
import torch

from ilod.data.feature_cache import FeatureCache

ENTRY = 7000  # A little over the bytes of one entry.


def image(number):
    return torch.full((3, 4, 4), number, dtype=torch.uint8)


def features(number):
    return {"a": torch.randn(64, 10, 10, generator=torch.Generator().manual_seed(number))}


def misses(cache, numbers, trunk="t"):
    """Ask for some images, check the answers, and return those that had to be computed."""
    computed = []
    for n in numbers:
        key = cache.key(trunk, image(n))
        found = (cache.load(key) or computed.append(n) or cache.store(key, features(n)))["a"]
        exact = features(n)["a"]
        assert ((found - exact).abs() <= exact.abs().amax(0) * (1 / 254 + 1 / 256)).all()
    return computed


def test_an_entry_is_known_by_its_pixels_and_its_trunk(tmp_path):
    assert misses(FeatureCache(tmp_path, 1e6), [1, 2, 1]) == [1, 2]
    assert misses(FeatureCache(tmp_path, 1e6), [2, 3]) == [3]
    assert misses(FeatureCache(tmp_path, 1e6), [2], trunk="other") == [2]


def test_past_its_budget_it_computes_and_keeps_what_it_has(tmp_path):
    cache = FeatureCache(tmp_path, 3 * ENTRY)
    misses(cache, range(5))
    assert misses(cache, range(5)) == [3, 4]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3 * ENTRY


def test_entries_of_earlier_runs_make_room_and_nothing_else_does(tmp_path):
    misses(FeatureCache(tmp_path, 3 * ENTRY), range(3))
    (tmp_path / "mine.features").write_text("A user's file.")
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    cache = FeatureCache(tmp_path, 3 * ENTRY)
    assert misses(cache, [0, 7, 8, 9, 0, 7, 8]) == [7, 8, 9]
    assert (tmp_path / "mine.features").exists()


def test_two_runs_share_one_budget(tmp_path):
    first, second = FeatureCache(tmp_path, 6 * ENTRY), FeatureCache(tmp_path, 6 * ENTRY)
    for number in range(8):
        misses(first, [number])
        assert misses(second, [number, 100 + number])[-1] == 100 + number
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 6 * ENTRY


@pytest.mark.parametrize("length", [0, 100, 3000])
def test_an_entry_that_was_cut_off_is_computed_again(tmp_path, length):
    misses(FeatureCache(tmp_path, 1e6), [1])
    os.truncate(next(tmp_path.iterdir()), length)
    assert misses(FeatureCache(tmp_path, 1e6), [1, 1]) == [1]


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert misses(FeatureCache(tmp_path / "file/cache", 1e6), [1, 1]) == [1, 1]
