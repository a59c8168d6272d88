"""Fixed proposals for a Fast R-CNN: from the user's files, or from EdgeBoxes through a cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils import comm

from ...errors import InputError
from ...utils.bulk import map_in_threads
from ..catalog import put
from ..identity import content_hashes
from ..readers.dataset import Record
from ..readers.images import read_image
from .edgeboxes import EdgeBoxes, Proposals
from .files import read_proposals, write_proposals

__all__ = ["ProposalSource", "edge_boxes"]

_VERSION = 1  # Raise this when the boxes change, so that older cache files are not used.


def edge_boxes(cfg: CfgNode) -> EdgeBoxes:
    """Build the `EdgeBoxes` that ILOD.PROPOSALS describes."""
    return EdgeBoxes(cfg.ILOD.PROPOSALS.COUNT, cfg.ILOD.PROPOSALS.EDGE_MODEL)


@dataclass
class ProposalSource:
    """The proposals of one split, which are read or computed when they are first needed.

    Attributes:
        cfg: gives ILOD.PROPOSALS.
        files: the user's proposal files. If there are none, EdgeBoxes makes the proposals.
        load_records: returns all of the split's records, for EdgeBoxes.
    """

    cfg: CfgNode
    files: Sequence[str]
    load_records: Callable[[], list[Record]]

    def __str__(self) -> str:
        return ", ".join(Path(file).name for file in self.files) or str(self._edge_boxes)

    def register(self, name: str) -> str:
        """Register a view of a dataset that has these proposals, and return the view's name.

        A dataset whose records already have proposals keeps them and its name, unless there are
        files.
        """
        if not self.files and all("proposal_boxes" in x for x in DatasetCatalog.get(name)):
            return name
        metadata = MetadataCatalog.get(name).as_dict() | {"proposals": str(self)}
        del metadata["name"]
        put(f"{name}_proposals", lambda: self.attach(DatasetCatalog.get(name)), metadata)
        return f"{name}_proposals"

    def attach(self, records: Sequence[Record]) -> list[Record]:
        """Return copies of the records that have Detectron2's fields for proposals."""
        attached = []
        for record in records:
            if (proposals := self._by_id.get(_id(record))) is None:
                raise InputError(
                    f"{', '.join(self.files)}: there are no proposals for image id {_id(record)} "
                    f"({record['file_name']})."
                )
            boxes, scores = proposals
            fields = {"proposal_boxes": boxes, "proposal_objectness_logits": scores}
            attached.append(record | fields | {"proposal_bbox_mode": BoxMode.XYXY_ABS})
        return attached

    @cached_property
    def _edge_boxes(self) -> EdgeBoxes:
        return edge_boxes(self.cfg)

    @cached_property
    def _by_id(self) -> dict[str, Proposals]:
        files = [Path(file).expanduser() for file in self.files] or [self._cache_file()]
        return {key: x for file in files for key, x in read_proposals(file).items()}

    def _cache_file(self) -> Path:
        """Return the cache's file, after computing it if need be. Its name hashes its inputs."""
        records, settings = self.load_records(), self.cfg.ILOD.PROPOSALS
        if len(set(map(_id, records))) < len(records):
            raise InputError(
                f"The images listed with {records[0]['file_name']} repeat an image id, "
                "so their proposals cannot be told apart."
            )
        key = hashlib.sha256(f"{_VERSION} {self} {settings.COUNT}".encode())
        for record, content in zip(records, content_hashes(records), strict=True):
            key.update(f"{_id(record)} {content}".encode())
        path = Path(settings.CACHE_DIR).expanduser() / f"edgeboxes_{key.hexdigest()[:16]}.pkl"
        if not path.is_file():
            shares = comm.gather(self._compute(records[comm.get_rank() :: comm.get_world_size()]))
            if comm.is_main_process():
                write_proposals(path, {key: x for share in shares for key, x in share.items()})
            comm.synchronize()
        return path

    def _compute(self, records: Sequence[Record]) -> dict[str, Proposals]:
        def propose(record: Record) -> Proposals:
            return self._edge_boxes(read_image(record["file_name"]))

        threads = self.cfg.ILOD.PROPOSALS.THREADS or os.cpu_count() or 1
        proposals = map_in_threads(propose, records, str(self), threads, brief=False)
        return dict(zip(map(_id, records), proposals, strict=True))


def _id(record: Record) -> str:
    return str(record.get("image_id", record["file_name"]))
