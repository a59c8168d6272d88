"""Decoding images in threads, caching them up to a budget, and resizing them on the device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

from ..errors import InputError
from ..utils.bulk import map_in_threads
from ..utils.devices import to_device
from ..utils.gpu_memory import IMAGE_CACHES, within_memory
from .identity import content_hash
from .readers.dataset import Record
from .readers.images import read_image, verify_image

__all__ = ["ImageStore", "is_reversed", "require_readable", "resize", "resized_shape"]

_BATCHES_AHEAD = 4


def require_readable(records: Sequence[Record]) -> None:
    """Decode every record's image once, so that a damaged one stops a run before it trains."""
    files = list(dict.fromkeys(record["file_name"] for record in records))
    map_in_threads(_verify_and_hash, files, "Checking images")


def _verify_and_hash(file: str) -> None:
    verify_image(file)
    content_hash(file)  # A training needs it next, and now the file is in the system's cache.


def is_reversed(image_format: str) -> bool:
    """Return whether INPUT.FORMAT orders the channels opposite to `read_image`'s RGB."""
    if image_format not in ("RGB", "BGR"):
        raise InputError(f"INPUT.FORMAT is {image_format}, but ilod reads RGB or BGR only.")
    return image_format == "BGR"


def resized_shape(height: int, width: int, short: int, long: int) -> tuple[int, int]:
    """Return an image's height and width after Detectron2's `ResizeShortestEdge`.

    Args:
        height: before resizing.
        width: before resizing.
        short: the length for the shorter side. 0 keeps the size.
        long: the limit on the longer side.
    """
    if short == 0:
        return height, width
    height, width = ResizeShortestEdge.get_output_shape(height, width, short, long)
    return max(height, 1), max(width, 1)


def resize(image: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize a (3, H, W) uint8 image to a height and width as Pillow's bilinear filter does."""
    if image.shape[1:] == shape:
        return image
    scale = partial(F.interpolate, size=shape, mode="bilinear", antialias=True)
    if image.is_cpu:  # Only the CPU has a uint8 kernel.
        return scale(image[None])[0]
    return within_memory(lambda: scale(image[None].float())[0].round_().byte(), image.device)


class ImageStore:
    """Serves the images of some records as (3, H, W) uint8 tensors on MODEL.DEVICE.

    Args:
        cfg: gives the device, the channel order and the number of threads.
        records: dataset dicts.
        largest: a short and a long side. A larger image is shrunk to them as it is decoded.
        budget: the bytes of images to cache. The others are decoded each time that they are needed.
    """

    def __init__(
        self, cfg: CfgNode, records: Sequence[Record], largest: tuple[int, int], budget: float = 0
    ) -> None:
        self.records, self.largest, self.budget = records, largest, budget
        self.device, self.reverse = torch.device(cfg.MODEL.DEVICE), is_reversed(cfg.INPUT.FORMAT)
        self.threads = max(cfg.DATALOADER.NUM_WORKERS, 1)
        self.cache: dict[int, Tensor] = {}
        self.used = 0
        if self.device.type == "cuda":
            IMAGE_CACHES.add(self)

    def release(self) -> bool:
        """Empty the cache, and keep no more images. Return whether it held any."""
        held, self.budget = bool(self.cache), 0
        self.cache.clear()
        return held

    def stream(self, batches: Iterable[list[int]]) -> Iterator[list[tuple[Record, Tensor]]]:
        """Yield the records and images of each batch of indices, decoding some batches ahead."""
        pool = ThreadPoolExecutor(self.threads)
        submitted = (
            [(i, None if i in self.cache else pool.submit(self._decode, i)) for i in batch]
            for batch in batches
        )
        try:
            queue = deque(islice(submitted, max(_BATCHES_AHEAD, self.threads)))
            while queue:
                queue.extend(islice(submitted, 1))
                yield [(self.records[i], self._collect(i, job)) for i, job in queue.popleft()]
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
            pixels = np.array(Image.fromarray(pixels).resize(shape[::-1], Resampling.BILINEAR))
        return np.ascontiguousarray(pixels[..., ::-1]) if self.reverse else pixels

    def _collect(self, index: int, future: Future | None) -> Tensor:
        if index in self.cache:
            return self.cache[index]
        pixels = torch.from_numpy(self._decode(index) if future is None else future.result())
        image = within_memory(lambda: to_device(pixels, self.device), self.device)
        image = image.permute(2, 0, 1)
        if self.used + image.numel() <= self.budget:
            self.cache[index] = image
            self.used += image.numel()
        return image
