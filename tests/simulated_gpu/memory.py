"""A model of PyTorch's caching allocator for one device. It keeps sizes and no data."""

from dataclasses import dataclass, field

import torch

MB = 2**20


@dataclass(eq=False)
class Segment:
    """One cudaMalloc. Only allocations of the same graph pool, stream and size class share it."""

    pool: object
    stream: object
    small: bool
    size: int
    gaps: dict = field(default_factory=dict)  # The length of each free block, by its start.

    @property
    def unused(self):
        return self.gaps.get(0) == self.size


class Allocator:
    """Best fit within cached segments, by the sizes of c10/cuda/CUDACachingAllocator.cpp."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.segments = []
        self.pool_users = {}  # A graph pool's segments stay reserved while a graph uses the pool.
        self.recording = None  # The pool of the capture that is under way.
        self.allocated = self.peak_allocated = self.reserved = self.peak_reserved = 0

    def allocate(self, size, stream):
        """Return a block as (segment, start, length), or raise `torch.OutOfMemoryError`."""
        size = max(_round_up(size, 512), 512)
        kind = self.recording if stream.capture else None, stream, size <= MB
        fits = [
            (length, index, start)
            for index, segment in enumerate(self.segments)
            if (segment.pool, segment.stream, segment.small) == kind
            for start, length in segment.gaps.items()
            if length >= size
        ]
        if fits:
            _, index, start = min(fits)
            segment = self.segments[index]
        else:
            segment, start = self._grow(size, kind), 0
        length = segment.gaps.pop(start)
        if length - size > (0 if segment.small else MB):
            segment.gaps[start + size], length = length - size, size
        self.allocated += length
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return segment, start, length

    def _grow(self, size, kind):
        size = 2 * MB if size <= MB else 20 * MB if size < 10 * MB else _round_up(size, 2 * MB)
        if self.reserved + size > self.capacity and self.recording is None:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MB} MiB.")
        self.segments.append(Segment(*kind, size, {0: size}))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self.segments[-1]

    def free(self, segment, start, length):
        self.allocated -= length
        length += segment.gaps.pop(start + length, 0)
        before = next((x for x, gap in list(segment.gaps.items()) if x + gap == start), start)
        segment.gaps[before] = start - before + length

    def empty_cache(self):
        if self.recording is not None:
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")
        self.segments = [x for x in self.segments if not x.unused or self.pool_users.get(x.pool)]
        self.reserved = sum(segment.size for segment in self.segments)

    def begin_pool(self, pool):
        if self.recording is not None:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        if self.pool_users.get(pool) == 0 and any(x.pool == pool for x in self.segments):
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED")
        self.recording = pool
        self.pool_users[pool] = self.pool_users.get(pool, 0) + 1

    def end_pool(self, pool):
        if self.recording != pool:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.recording = None

    def release_pool(self, pool):
        self.pool_users[pool] -= 1


def _round_up(size, multiple):
    return size + -size % multiple
