"""Pictures decoded in threads, kept in memory up to a budget, and resized on the device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.data.transforms import ResizeShortestEdge
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..utils.devices import to_device
from ..utils.gpu_memory import IMAGE_CACHES, within_memory
from .readers.dataset import Record
from .readers.images import read_image, verify_image

__all__ = ["ImageStore", "is_reversed", "require_readable", "resize", "resized_shape"]

_BATCHES_AHEAD = 4


def require_readable(records: Sequence[Record]) -> None:
    """Decode every picture once, so that a damaged one stops a run before it has begun."""
    files = list(dict.fromkeys(record["file_name"] for record in records))
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(files), 1000):
            list(pool.map(verify_image, files[start : start + 1000]))


def is_reversed(image_format: str) -> bool:
    """Whether a model takes the channels in the opposite order to `read_image`'s."""
    if image_format not in ("RGB", "BGR"):
        raise InputError(f"INPUT.FORMAT is {image_format}, but ilod reads RGB or BGR only.")
    return image_format == "BGR"


def resized_shape(height: int, width: int, short: int, long: int) -> tuple[int, int]:
    """By Detectron2's rule, under which a `short` of 0 keeps the size."""
    if short == 0:
        return height, width
    height, width = ResizeShortestEdge.get_output_shape(height, width, short, long)
    return max(height, 1), max(width, 1)


def resize(picture: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize a (3, H, W) uint8 picture as Pillow's bilinear filter does, on any device."""
    if picture.shape[1:] == shape:
        return picture
    scale = partial(F.interpolate, size=shape, mode="bilinear", antialias=True)
    if picture.is_cpu:  # Only the CPU has a uint8 kernel.
        return scale(picture[None])[0]
    return within_memory(lambda: scale(picture[None].float())[0].round_().byte(), picture.device)


class ImageStore:
    """Serves the pictures of some records as (3, H, W) uint8 tensors on a device.

    A picture larger than `largest`, a short and a long side, is shrunk as it is decoded. Pictures
    are kept until they fill `budget` bytes; the others are decoded each time that they are needed.
    """

    def __init__(
        self,
        records: Sequence[Record],
        *,
        device: torch.device,
        image_format: str,
        largest: tuple[int, int],
        threads: int,
        budget: float = 0,
    ) -> None:
        self.records, self.device, self.largest = records, device, largest
        self.reverse, self.threads, self.budget = is_reversed(image_format), max(threads, 1), budget
        self.cache: dict[int, Tensor] = {}
        self.used = 0
        if device.type == "cuda":
            IMAGE_CACHES.add(self)

    def release(self) -> bool:
        """Empty the cache, and keep no more images. Return whether it held any."""
        held, self.budget = bool(self.cache), 0
        self.cache.clear()
        return held

    def stream(self, batches: Iterable[list[int]]) -> Iterator[list[tuple[Record, Tensor]]]:
        """The records and pictures of each batch of indices, decoded a few batches ahead."""
        pool = ThreadPoolExecutor(self.threads)
        orders = (
            [(i, None if i in self.cache else pool.submit(self._decode, i)) for i in batch]
            for batch in batches
        )
        try:
            queue = deque(islice(orders, max(_BATCHES_AHEAD, self.threads)))
            while queue:
                queue.extend(islice(orders, 1))
                yield [(self.records[i], self._collect(i, order)) for i, order in queue.popleft()]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _decode(self, index: int) -> np.ndarray:
        record = self.records[index]
        pixels = read_image(record["file_name"])
        height, width = pixels.shape[:2]
        if (record["height"], record["width"]) != (height, width):
            raise InputError(
                f"{record['file_name']} is {width}x{height}, "
                f"but its labels are for {record['width']}x{record['height']}."
            )
        shape = resized_shape(height, width, *self.largest)
        if shape[0] < height:
            pixels = np.array(
                Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BILINEAR)
            )
        return np.ascontiguousarray(pixels[..., ::-1]) if self.reverse else pixels

    def _collect(self, index: int, order: Future | None) -> Tensor:
        if index in self.cache:
            return self.cache[index]
        pixels = torch.from_numpy(self._decode(index) if order is None else order.result())
        picture = within_memory(lambda: to_device(pixels, self.device), self.device)
        picture = picture.permute(2, 0, 1)
        if self.used + picture.numel() <= self.budget:
            self.cache[index] = picture
            self.used += picture.numel()
        return picture
