"""Fixed proposals for a Fast R-CNN: from the user's files, or from EdgeBoxes through a cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils import comm

from ...errors import InputError
from ...utils.console import track
from ..catalog import put
from ..identity import content_hashes
from ..readers.dataset import Record
from ..readers.images import read_image
from .edgeboxes import EdgeBoxes, Proposals
from .files import read_proposals, write_proposals

__all__ = ["ProposalSource", "edge_boxes"]

_VERSION = 1  # Of how the boxes are computed. Raising it leaves older caches unused.


def edge_boxes(cfg: CfgNode) -> EdgeBoxes:
    return EdgeBoxes(cfg.ILOD.PROPOSALS.COUNT, cfg.ILOD.PROPOSALS.EDGE_MODEL)


@dataclass
class ProposalSource:
    """The proposals of one split, which are read or computed when they are first needed."""

    cfg: CfgNode
    files: Sequence[str]  # If there are none, EdgeBoxes makes the proposals ...
    pictures: Callable[[], list[Record]]  # ... for these records.

    def __str__(self) -> str:
        return ", ".join(Path(file).name for file in self.files) or str(self._edge_boxes)

    def register(self, name: str) -> str:
        """The name of a data set of the split's pictures with proposals, which may be its own."""
        if not self.files and all("proposal_boxes" in x for x in DatasetCatalog.get(name)):
            return name
        metadata = MetadataCatalog.get(name).as_dict() | {"proposals": str(self)}
        del metadata["name"]
        put(f"{name}_proposals", lambda: self.attach(DatasetCatalog.get(name)), metadata)
        return f"{name}_proposals"

    def attach(self, records: Sequence[Record]) -> list[Record]:
        """The records, with Detectron2's fields for proposals."""
        attached = []
        for record in records:
            if (own := self._by_id.get(_id(record))) is None:
                raise InputError(
                    f"{', '.join(self.files)}: there are no proposals for image id {_id(record)} "
                    f"({record['file_name']})."
                )
            fields = {"proposal_boxes": own.boxes, "proposal_objectness_logits": own.scores}
            attached.append(record | fields | {"proposal_bbox_mode": BoxMode.XYXY_ABS})
        return attached

    @cached_property
    def _edge_boxes(self) -> EdgeBoxes:
        return edge_boxes(self.cfg)

    @cached_property
    def _by_id(self) -> dict[str, Proposals]:
        files = [Path(file).expanduser() for file in self.files] or [self._cached()]
        return {key: own for file in files for key, own in read_proposals(file).items()}

    def _cached(self) -> Path:
        """The cache's file, which is named by all that decides its content."""
        records, settings = self.pictures(), self.cfg.ILOD.PROPOSALS
        if len(set(map(_id, records))) < len(records):
            raise InputError(
                f"The pictures listed with {records[0]['file_name']} repeat an image id, "
                "so their proposals cannot be told apart."
            )
        key = hashlib.sha256(f"{_VERSION} {self} {settings.COUNT}".encode())
        for record, content in zip(records, content_hashes(records), strict=True):
            key.update(f"{_id(record)} {content}".encode())
        path = Path(settings.CACHE_DIR).expanduser() / f"edgeboxes_{key.hexdigest()[:16]}.pkl"
        if not path.is_file():
            shares = comm.gather(self._compute(records[comm.get_rank() :: comm.get_world_size()]))
            if comm.is_main_process():
                write_proposals(path, {key: own for share in shares for key, own in share.items()})
            comm.synchronize()
        return path

    def _compute(self, records: Sequence[Record]) -> dict[str, Proposals]:
        def propose(record: Record) -> Proposals:
            return self._edge_boxes(read_image(record["file_name"]))

        pool = ThreadPoolExecutor(self.cfg.ILOD.PROPOSALS.THREADS or os.cpu_count())
        try:  # OpenCV releases the GIL.
            found = zip(track(records, str(self)), pool.map(propose, records), strict=True)
            return {_id(record): own for record, own in found}
        finally:
            pool.shutdown(cancel_futures=True)


def _id(record: Record) -> str:
    return str(record.get("image_id", record["file_name"]))
