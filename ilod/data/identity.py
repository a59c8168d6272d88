"""Identifying an image by its content: copies by a file hash, near-duplicates by a perceptual one.

A perceptual hash alone cannot tell a copy from another shot of a fixed camera. So two similar
images are near-duplicates only if their objects lie in the same places, or if the pair is
distinctive: much closer to each other than to the rest of the data.

Shapes: N images, V views of each, B bytes in a perceptual hash, G boxes.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from ..errors import InputError
from ..utils.bulk import map_in_threads
from ..utils.console import track
from ..utils.files import digest
from .readers.dataset import Record
from .readers.images import read_image

__all__ = [
    "content_hash",
    "content_hashes",
    "duplicate_groups",
    "perceptual_hashes",
    "resemble",
    "source_image",
    "twins",
]

# A hash has 144 bits. Re-encoding an image changes up to 4 of them, and a pan by 2% of the width
# about 22. Unrelated VOC images differ in about 70, and hardly ever in fewer than 30.
_HASH_SIDE, _SIMILAR_BITS, _RE_ENCODED_BITS = 12, 26, 4
_NEIGHBOURS = 32  # More similar images than this come from a fixed camera or a long clip.
_MARGIN_BITS = 18  # A pair is distinctive if it is this much closer than those neighbours.
# An image is plain if less than this share of its pixels has a gradient above _EDGE_STRENGTH. Its
# hash says little but where its object is, so only a flipped, turned or re-encoded copy counts.
_PLAIN_SHARE, _EDGE_STRENGTH = 0.08, 4
_THUMBNAIL, _BORDER = 96, 8
_CLIP_PARTS = 14  # A single long clip is cut into this many, so that two make a validation split.

# Roboflow exports a.png as a_png.rf.<hash>.jpg, and turns the dots to dashes if that is uploaded.
_ROBOFLOW_COPY = re.compile(
    r"(.+?)(?:_(jpe?g|png|bmp|webp|tiff?))?(?:\.rf\.\w|-rf-[0-9a-f]{32})", re.IGNORECASE
)

_FEATURES: dict[str, "_Features"] = {}


def content_hash(path: str | os.PathLike[str]) -> str:
    """Hash a whole file. It is read once in a process, unless it changes.

    Returns:
        The first 32 hexadecimal digits of its SHA-256.
    """
    status = os.stat(path)
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _cached_hash(os.fspath(path), hash(stamp))


@cache
def _cached_hash(path: str, stamp: int) -> str:
    """Hash a file. `stamp` is only part of the cache's key, and changes when the file does."""
    return digest(path)[:32]


def content_hashes(records: Sequence[Record]) -> list[str]:
    """Return the `content_hash` of each record's image, computed in threads."""
    return map_in_threads(content_hash, [x["file_name"] for x in records], "Hashing images")


def perceptual_hashes(records: Sequence[Record], views: int = 1) -> np.ndarray:
    """Compute ImageHash's DCT hash of each record's image.

    Args:
        records: dataset dicts.
        views: how many views to hash. The first is the image as it is, and the others are flipped,
            turned, panned or zoomed.

    Returns:
        (N, V, B) packed bits.
    """
    hashes = [features.hashes[:views] for features in _features_of(records, views)]
    return np.array(hashes, np.uint8).reshape(len(records), views, _HASH_SIDE**2 // 8)


def source_image(file_name: str) -> str:
    """Return the same key for an image and all of Roboflow's augmented copies in its folder."""
    folder, name = os.path.split(file_name)
    if match := _ROBOFLOW_COPY.match(name):
        return os.path.join(folder, ".".join(filter(None, match.groups())))
    return file_name


def duplicate_groups(records: Sequence[Record]) -> list[int]:
    """Group copies of an image, and neighbouring frames of a clip.

    A chain of frames that takes in half of the data is cut into runs of consecutive file names, so
    that a single video can still be split. A missing file is known by its name alone.

    Returns:
        A group number for each record.
    """
    rows = [row for row, record in enumerate(records) if os.path.isfile(record["file_name"])]
    present = [records[row] for row in rows]
    copies = _links_between_equal(enumerate(source_image(x["file_name"]) for x in records))
    copies += _links_between_equal(zip(rows, content_hashes(present), strict=True))
    distinctive, neighbouring = [], []
    for pair in _pairs_within(present):
        if pair.is_distinctive:
            distinctive.append((rows[pair.row], rows[pair.other]))
        elif _same_objects(present[pair.row], present[pair.other], pair):
            neighbouring.append((rows[pair.row], rows[pair.other]))
    groups = _components(len(records), copies + distinctive + neighbouring)

    # A group that holds half of the data is cut up, but never between the images of one `unit`.
    clip = np.flatnonzero(np.bincount(groups)[groups] >= len(records) / 2).tolist()
    units = _components(len(records), copies + distinctive)
    if np.bincount(units).max(initial=0) > len(records) / 2:
        units = _components(len(records), copies)
    new_groups: dict[int, int] = {}
    for position, row in enumerate(sorted(clip, key=lambda row: records[row]["file_name"])):
        part = _CLIP_PARTS * position // len(clip)
        groups[row] = new_groups.setdefault(units[row], len(records) + part)
    return groups.tolist()


def twins(records: Sequence[Record], others: Sequence[Record]) -> np.ndarray:
    """Find the records that are copies or near-duplicates of some others.

    Args:
        records: dataset dicts with XYXY boxes.
        others: likewise. Both must be annotated for the same classes, or for none.

    Returns:
        (N,) booleans.
    """
    if not others:
        return np.zeros(len(records), bool)
    known = {*content_hashes(others), *filter(None, map(_roboflow_source, others))}
    keys = zip(content_hashes(records), map(_roboflow_source, records), strict=True)
    certain = np.array([not known.isdisjoint(own) for own in keys], bool)
    distinctive, agreeing = np.zeros((2, len(records)), bool)
    for pair in _similar_pairs(records, perceptual_hashes(others)[:, 0]):
        record, other = records[pair.row], others[pair.other]
        agree = bool(_same_objects(record, other, pair, exactly=pair.is_distinctive))
        distinctive[pair.row] |= pair.is_distinctive
        agreeing[pair.row] |= agree
        certain[pair.row] |= agree and pair.is_distinctive
    certain |= _unless_fixed_camera(records, distinctive & ~certain)
    found = certain | agreeing
    # Where objects never move, as on a production line, nearly every image would be a twin.
    return certain if found.sum() > 0.9 * len(records) else found


def resemble(records: Sequence[Record], hashes: np.ndarray) -> np.ndarray:
    """Find the records that are near-duplicates of images of which only the hashes are left.

    Args:
        records: dataset dicts with XYXY boxes.
        hashes: (M, B) perceptual hashes.

    Returns:
        (N,) booleans.
    """
    found = np.zeros(len(records), bool)
    found[[pair.row for pair in _similar_pairs(records, hashes) if pair.is_distinctive]] = True
    return _unless_fixed_camera(records, found)


def _unless_fixed_camera(records: Sequence[Record], found: np.ndarray) -> np.ndarray:
    """Clear the flags of records whose scene recurs in the dataset, mostly with other objects."""
    if not found.any():
        return found
    agreements: dict[int, list[bool]] = defaultdict(list)
    for pair in _pairs_within(records):
        if found[pair.row]:
            agree = _same_objects(records[pair.row], records[pair.other], pair)
            agreements[pair.row] += [] if agree is None else [agree]
    found[[row for row, x in agreements.items() if sum(x) < 0.2 * len(x)]] = False
    return found


class _View(NamedTuple):
    """A transposed, flipped, panned or zoomed view of an image, relative to the image's size."""

    transpose: bool = False
    flip: tuple[int, ...] = (1, 1)
    pan: tuple[float, ...] = (0, 0)
    extent: float = 1

    def of_image(self, bordered: np.ndarray) -> Image.Image:
        """Return this view of a thumbnail that has a border, at the size that the hash takes."""
        pixels = (bordered.T if self.transpose else bordered)[:: self.flip[1], :: self.flip[0]]
        corners = np.array(self.pan) + 0.5 + np.array([[-0.5], [0.5]]) * self.extent
        box = tuple((_BORDER + _THUMBNAIL * corners).ravel())
        return Image.fromarray(pixels).resize((4 * _HASH_SIDE,) * 2, Image.Resampling.BILINEAR, box)

    def of_boxes(self, record: Record) -> np.ndarray:
        """Return a record's (G, 4) boxes in this view, measured from its centre."""
        boxes = np.array([box["bbox"] for box in record["annotations"]]).reshape(-1, 2, 2)
        corners = boxes / (record["width"], record["height"]) - 0.5
        corners = (corners[..., ::-1] if self.transpose else corners) * self.flip
        return np.sort((corners - self.pan) / self.extent, 1).reshape(-1, 4)


_FLIPS = [_View(swap, flip) for swap in (False, True) for flip in product((1, -1), repeat=2)]
_VIEWS = [
    *_FLIPS,
    *(_View(pan=pan) for pan in product((0, -0.035, 0.035), repeat=2) if any(pan)),
    *(_View(extent=extent) for extent in (0.92, 1.08)),
]


class _Pair(NamedTuple):
    """A record that is similar to another image in one of its views.

    Attributes:
        row: the record's index.
        other: the other image's index.
        view: the view of the record that is nearest to the other image.
        bits: the Hamming distance between their hashes.
        is_distinctive: whether they are much closer to each other than to the rest of the data.
    """

    row: int
    other: int
    view: _View
    bits: int
    is_distinctive: bool


class _Features(NamedTuple):
    hashes: np.ndarray  # (V, B)
    is_plain: bool


def _features_of(records: Sequence[Record], views: int) -> list[_Features]:
    files = [record["file_name"] for record in records]
    return map_in_threads(partial(_features, count=views), files, "Computing perceptual hashes")


def _features(path: str, count: int) -> _Features:
    content = content_hash(path)
    if content not in _FEATURES or len(_FEATURES[content].hashes) < count:
        thumbnail = _thumbnail(path)
        bordered = np.pad(thumbnail, _BORDER, "edge")
        views = (view.of_image(bordered) for view in _VIEWS[:count])
        bits = [imagehash.phash(view, _HASH_SIDE).hash.ravel() for view in views]
        edges = np.hypot(*np.gradient(thumbnail)) > _EDGE_STRENGTH
        _FEATURES[content] = _Features(np.packbits(bits, 1), bool(edges.mean() < _PLAIN_SHARE))
    return _FEATURES[content]


def _thumbnail(path: str) -> np.ndarray:
    """Return a small grey image. A blank or unreadable one gives noise, which matches nothing."""
    with suppress(InputError):
        grey = Image.fromarray(read_image(path)).convert("L")
        pixels = np.asarray(grey.resize((_THUMBNAIL,) * 2, Image.Resampling.BOX))
        if np.ptp(pixels) > _EDGE_STRENGTH:
            return pixels
    noise = np.random.default_rng(int(content_hash(path), 16))
    return noise.integers(256, size=(_THUMBNAIL,) * 2, dtype=np.uint8)


def _pairs_within(records: Sequence[Record]) -> Iterator[_Pair]:
    """Pair each record with the others that look like it."""
    return _similar_pairs(records, perceptual_hashes(records, len(_VIEWS))[:, 0], same_set=True)


def _similar_pairs(
    records: Sequence[Record], hashes: np.ndarray, same_set: bool = False
) -> Iterator[_Pair]:
    """Pair each record with the nearest `hashes` that are similar to it, one record at a time.

    `same_set` says that the hashes are those of the records, so that none is paired with itself.
    """
    if not len(records) or not len(hashes):
        return
    images, hashes = _features_of(records, len(_VIEWS)), np.ascontiguousarray(hashes)
    everything = hashes if same_set else np.vstack([hashes, *(x.hashes[0] for x in images)])
    rank = min(_NEIGHBOURS, max(len(everything) // 2, 4))
    for row, features in enumerate(track(images, "Looking for near-duplicates", brief=True)):
        views = features.hashes[: len(_FLIPS)] if features.is_plain else features.hashes
        bits, others = _nearest(views, hashes, _NEIGHBOURS)
        close = np.argwhere((bits <= _SIMILAR_BITS) & (others != (row if same_set else -1)))
        if not len(close):
            continue
        ranked = _nearest(features.hashes[:1], everything, rank + 1)[0][0]
        usual = ranked[rank] if rank < len(ranked) else np.inf
        limit = min(usual - _MARGIN_BITS, _RE_ENCODED_BITS if features.is_plain else _SIMILAR_BITS)
        best: dict[int, _Pair] = {}
        for view, place in sorted(close.tolist(), key=lambda at: bits[at[0], at[1]]):
            other, distance = int(others[view, place]), int(bits[view, place])
            if (distance <= limit or view == 0) and len(best) < _NEIGHBOURS:
                best.setdefault(other, _Pair(row, other, _VIEWS[view], distance, distance <= limit))
        yield from best.values()


def _nearest(queries: np.ndarray, hashes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hamming distances and indices of each query's nearest hashes, nearest first."""
    import cv2  # It comes with Detectron2, which reading a dataset does not need.

    count = min(count, len(hashes))
    return cv2.batchDistance(queries, hashes, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=count)


def _same_objects(record: Record, other: Record, pair: _Pair, exactly: bool = False) -> bool | None:
    """Return whether most boxes of two images agree in class and place, or None if unknown.

    With `exactly` they must agree as in copies, and otherwise as in neighbouring frames.
    """
    fewer, more = sorted(len(x["annotations"]) for x in (record, other))
    if not more or fewer < 0.7 * more:
        return False if more else None
    if not all("width" in x for x in (record, other)):
        return None
    boxes, other_boxes = pair.view.of_boxes(record), _VIEWS[0].of_boxes(other)
    # Unless the camera is fixed, each bit may stand for a pan by a thousandth of the image.
    sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    slack = 0.05 * sides if exactly else 0.2 * sides + pair.is_distinctive * pair.bits / 1000
    near = (np.abs(boxes[:, None] - other_boxes) <= slack[:, None]).all(2)
    classes = ([box["category_id"] for box in x["annotations"]] for x in (record, other))
    near &= np.equal.outer(*classes)
    return bool(min(near.any(0).sum(), near.any(1).sum()) >= 0.7 * more)


def _roboflow_source(record: Record) -> str | None:
    """Rotated and cropped copies defeat a perceptual hash, but keep their source's name."""
    name = os.path.basename(record["file_name"])
    return source_image(name) if _ROBOFLOW_COPY.match(name) else None


def _links_between_equal(keys: Iterable[tuple[int, Hashable]]) -> list[tuple[int, int]]:
    first: dict[Hashable, int] = {}
    return [(row, first.setdefault(key, row)) for row, key in keys]


def _components(count: int, links: list[tuple[int, int]]) -> np.ndarray:
    """Return the connected component of each of `count` nodes."""
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    ends = tuple(np.array(links, int).reshape(-1, 2).T)
    graph = coo_array((np.ones(len(links), bool), ends), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]
