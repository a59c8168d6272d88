"""An image is known by its content: exactly by a hash of its file, and nearly by a perceptual hash.

A perceptual hash alone cannot tell a copy from another shot of a fixed camera, so two images that
look alike are near-duplicates only if their objects lie in the same places, or if they are much
closer to each other than to the rest of the data.

Shapes: N images, V views of each, B bytes in a perceptual hash, G boxes.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple, TypeVar

import imagehash
import numpy as np
from PIL import Image

from ..errors import InputError
from ..utils.console import track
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

T = TypeVar("T")

# Of a hash's 144 bits, re-encoding changes up to 4, a pan by 2% of the width about 22, and
# unrelated VOC images differ in about 70, and hardly ever in under 30.
_HASH_SIDE, _ALIKE = 12, 26
_NEIGHBOURS = 32  # More images than this with one look are a fixed camera, or a long clip.
_MARGIN = 18  # A pair stands out if it is this many bits closer than those neighbours.
# The hash of an image that is nearly all plain background tells little but where its object is.
# With fewer edges than this share of its pixels, only a flipped, turned or re-encoded copy
# stands out.
_PLAIN, _EDGE, _RE_ENCODED = 0.08, 4, 4
_THUMBNAIL, _BORDER = 96, 8
_RUNS = 14  # A single long clip is cut into this many, so that two make a validation split.

# Roboflow exports a.png as a_png.rf.<hash>.jpg, and turns the dots to dashes if that is uploaded.
_COPY = re.compile(
    r"(.+?)(?:_(jpe?g|png|bmp|webp|tiff?))?(?:\.rf\.\w|-rf-[0-9a-f]{32})", re.IGNORECASE
)

_CONTENT: dict[tuple, str] = {}
_LOOKS: dict[str, "_Look"] = {}


def content_hash(path: str | os.PathLike[str]) -> str:
    """Hash a whole file. It is read once in a process, unless it changes.

    Returns:
        The first 32 hexadecimal digits of its SHA-256.
    """
    status = os.stat(path)
    stamp = os.fspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if stamp not in _CONTENT:
        with open(path, "rb", buffering=0) as file:
            total = hashlib.sha256()
            while block := file.read(min(status.st_size + 1, 2**20)):
                total.update(block)
        _CONTENT[stamp] = total.hexdigest()[:32]
    return _CONTENT[stamp]


def content_hashes(records: Sequence[Record]) -> list[str]:
    """Return the `content_hash` of each record's image, computed in threads."""
    return _for_each(content_hash, records, "Hashing images")


def perceptual_hashes(records: Sequence[Record], views: int = 1) -> np.ndarray:
    """Compute ImageHash's DCT hash of each record's image.

    Args:
        records: dataset dicts.
        views: how many views to hash. The first is the image as it is, and the others are flipped,
            turned, panned or zoomed.

    Returns:
        (N, V, B) packed bits.
    """
    hashes = [look.hashes[:views] for look in _looks(records, views)]
    return np.array(hashes, np.uint8).reshape(len(records), views, _HASH_SIDE**2 // 8)


def source_image(file_name: str) -> str:
    """Return the same key for an image and all of Roboflow's augmented copies in its folder."""
    folder, name = os.path.split(file_name)
    if match := _COPY.match(name):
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
    copies = _equal(enumerate(source_image(record["file_name"]) for record in records))
    copies += _equal(zip(rows, content_hashes(present), strict=True))
    clear, chained = [], []
    for pair in _alike(present, perceptual_hashes(present, len(_VIEWS))[:, 0], among_own=True):
        if pair.stands_out:
            clear.append((rows[pair.row], rows[pair.other]))
        elif _same_objects(present[pair.row], present[pair.other], pair):
            chained.append((rows[pair.row], rows[pair.other]))

    groups = _components(len(records), copies + clear + chained)
    chain = np.flatnonzero(np.bincount(groups)[groups] >= len(records) / 2).tolist()
    parts = _components(len(records), copies + clear)
    if np.bincount(parts).max(initial=0) > len(records) / 2:
        parts = _components(len(records), copies)
    runs: dict[int, int] = {}
    for place, row in enumerate(sorted(chain, key=lambda row: records[row]["file_name"])):
        groups[row] = runs.setdefault(parts[row], len(records) + _RUNS * place // len(chain))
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
    clear = np.array([not known.isdisjoint(own) for own in keys], bool)
    standing_out, agreeing = np.zeros((2, len(records)), bool)
    for pair in _alike(records, perceptual_hashes(others)[:, 0]):
        agree = bool(_same_objects(records[pair.row], others[pair.other], pair, pair.stands_out))
        standing_out[pair.row] |= pair.stands_out
        agreeing[pair.row] |= agree
        clear[pair.row] |= agree and pair.stands_out
    clear |= _unless_fixed_camera(records, standing_out & ~clear)
    found = clear | agreeing
    # Where objects never move, as on a production line, nearly every image would be a twin.
    return clear if found.sum() > 0.9 * len(records) else found


def resemble(records: Sequence[Record], hashes: np.ndarray) -> np.ndarray:
    """Find the records that are near-duplicates of images of which only the hashes are left.

    Args:
        records: dataset dicts with XYXY boxes.
        hashes: (M, B) perceptual hashes.

    Returns:
        (N,) booleans.
    """
    found = np.zeros(len(records), bool)
    found[[pair.row for pair in _alike(records, hashes) if pair.stands_out]] = True
    return _unless_fixed_camera(records, found)


def _unless_fixed_camera(records: Sequence[Record], found: np.ndarray) -> np.ndarray:
    """Drop those of `found` whose look recurs among the records, mostly with other objects."""
    if not found.any():
        return found
    verdicts: dict[int, list[bool]] = defaultdict(list)
    for pair in _alike(records, perceptual_hashes(records, len(_VIEWS))[:, 0], among_own=True):
        if found[pair.row]:
            agree = _same_objects(records[pair.row], records[pair.other], pair)
            verdicts[pair.row] += [] if agree is None else [agree]
    found[[row for row, own in verdicts.items() if sum(own) < 0.2 * len(own)]] = False
    return found


class _View(NamedTuple):
    """A way to look at an image. Lengths are shares of its sides."""

    swap: bool = False
    flip: tuple[int, ...] = (1, 1)
    pan: tuple[float, ...] = (0, 0)
    extent: float = 1

    def of_image(self, bordered: np.ndarray) -> Image.Image:
        pixels = (bordered.T if self.swap else bordered)[:: self.flip[1], :: self.flip[0]]
        corners = np.array(self.pan) + 0.5 + np.array([[-0.5], [0.5]]) * self.extent
        box = tuple((_BORDER + _THUMBNAIL * corners).ravel())
        return Image.fromarray(pixels).resize((4 * _HASH_SIDE,) * 2, Image.Resampling.BILINEAR, box)

    def of_boxes(self, record: Record) -> np.ndarray:
        """(G, 4) boxes, measured from the centre."""
        boxes = np.array([box["bbox"] for box in record["annotations"]]).reshape(-1, 2, 2)
        corners = boxes / (record["width"], record["height"]) - 0.5
        corners = (corners[..., ::-1] if self.swap else corners) * self.flip
        return np.sort((corners - self.pan) / self.extent, 1).reshape(-1, 4)


_VIEWS = [
    *(_View(swap, flip) for swap in (False, True) for flip in product((1, -1), repeat=2)),
    *(_View(pan=pan) for pan in product((0, -0.035, 0.035), repeat=2) if any(pan)),
    *(_View(extent=extent) for extent in (0.92, 1.08)),
]


class _Pair(NamedTuple):
    """A record that looks like another image in one of its views."""

    row: int
    other: int
    view: _View
    bits: int
    stands_out: bool


class _Look(NamedTuple):
    hashes: np.ndarray  # (V, B)
    is_plain: bool


def _looks(records: Sequence[Record], views: int) -> list[_Look]:
    return _for_each(partial(_look, count=views), records, "Computing perceptual hashes")


def _look(path: str, count: int) -> _Look:
    content = content_hash(path)
    if content not in _LOOKS or len(_LOOKS[content].hashes) < count:
        thumbnail = _thumbnail(path)
        bordered = np.pad(thumbnail, _BORDER, "edge")
        views = (view.of_image(bordered) for view in _VIEWS[:count])
        bits = [imagehash.phash(view, _HASH_SIDE).hash.ravel() for view in views]
        edges = np.hypot(*np.gradient(thumbnail)) > _EDGE
        _LOOKS[content] = _Look(np.packbits(bits, 1), bool(edges.mean() < _PLAIN))
    return _LOOKS[content]


def _thumbnail(path: str) -> np.ndarray:
    """Small and grey. A blank image, or one that only a user's loader reads, resembles no other."""
    with suppress(InputError):
        grey = Image.fromarray(read_image(path)).convert("L")
        pixels = np.asarray(grey.resize((_THUMBNAIL,) * 2, Image.Resampling.BOX))
        if np.ptp(pixels) > _EDGE:
            return pixels
    noise = np.random.default_rng(int(content_hash(path), 16))
    return noise.integers(256, size=(_THUMBNAIL,) * 2, dtype=np.uint8)


def _alike(
    records: Sequence[Record], hashes: np.ndarray, among_own: bool = False
) -> Iterator[_Pair]:
    """Pair each record with the nearest `hashes` that look like it, in memory that stays flat."""
    if not len(records) or not len(hashes):
        return
    looks, hashes = _looks(records, len(_VIEWS)), np.ascontiguousarray(hashes)
    everything = hashes if among_own else np.vstack([hashes, *(x.hashes[0] for x in looks)])
    rank = min(_NEIGHBOURS, max(len(everything) // 2, 4))
    for row, look in enumerate(track(looks, "Looking for near-duplicates", brief=True)):
        bits, others = _nearest(look.hashes[: 8 if look.is_plain else None], hashes, _NEIGHBOURS)
        close = np.argwhere((bits <= _ALIKE) & (others != (row if among_own else -1)))
        if not len(close):
            continue
        usual = np.append(_nearest(look.hashes[:1], everything, rank + 1)[0], [np.inf] * rank)[rank]
        limit = min(usual - _MARGIN, _RE_ENCODED if look.is_plain else _ALIKE)
        best: dict[int, _Pair] = {}
        for view, place in sorted(close.tolist(), key=lambda at: bits[at[0], at[1]]):
            other, apart = int(others[view, place]), int(bits[view, place])
            if (apart <= limit or view == 0) and len(best) < _NEIGHBOURS:
                best.setdefault(other, _Pair(row, other, _VIEWS[view], apart, apart <= limit))
        yield from best.values()


def _nearest(queries: np.ndarray, hashes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The Hamming distances and the indices of each query's nearest hashes, nearest first."""
    import cv2  # It comes with Detectron2, which reading a dataset does not need.

    count = min(count, len(hashes))
    return cv2.batchDistance(queries, hashes, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=count)


def _same_objects(record: Record, other: Record, pair: _Pair, exactly: bool = False) -> bool | None:
    """Whether most boxes of the two agree in class and place, or None if they cannot say.

    They agree `exactly` in copies, and otherwise as they do in neighbouring frames.
    """
    fewer, more = sorted(len(x["annotations"]) for x in (record, other))
    if not more or fewer < 0.7 * more:
        return False if more else None
    if not all("width" in x for x in (record, other)):
        return None
    own, theirs = pair.view.of_boxes(record), _VIEWS[0].of_boxes(other)
    # Unless the camera is fixed, each bit may stand for a pan by a thousandth of the image.
    sides = np.tile(own[:, 2:] - own[:, :2], 2)
    slack = 0.05 * sides if exactly else 0.2 * sides + pair.stands_out * pair.bits / 1000
    near = (np.abs(own[:, None] - theirs) <= slack[:, None]).all(2)
    near &= np.equal.outer(
        *([box["category_id"] for box in x["annotations"]] for x in (record, other))
    )
    return bool(min(near.any(0).sum(), near.any(1).sum()) >= 0.7 * more)


def _roboflow_source(record: Record) -> str | None:
    """Rotated and cropped copies defeat a perceptual hash, but keep their source's name."""
    name = os.path.basename(record["file_name"])
    return source_image(name) if _COPY.match(name) else None


def _equal(keys: Iterable[tuple[int, Hashable]]) -> list[tuple[int, int]]:
    first: dict[Hashable, int] = {}
    return [(row, first.setdefault(key, row)) for row, key in keys]


def _components(count: int, links: list[tuple[int, int]]) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    ends = tuple(np.array(links, int).reshape(-1, 2).T)
    graph = coo_array((np.ones(len(links), bool), ends), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _for_each(function: Callable[[str], T], records: Sequence[Record], title: str) -> list[T]:
    """Apply a function to each record's file, in threads that take many files at a time."""
    files = [record["file_name"] for record in records]
    size = min(len(files) // 100 + 1, 256)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        tasks = [
            pool.submit(lambda start: [function(x) for x in files[start : start + size]], start)
            for start in range(0, len(files), size)
        ]
        return [result for task in track(tasks, title, brief=True) for result in task.result()]
    finally:
        pool.shutdown(cancel_futures=True)
