"""EdgeBoxes proposals (Zitnick and Dollár, 2014), from OpenCV's ximgproc.

OpenCV is imported where it is used, since Detectron2 does not require it.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...utils.files import digest

__all__ = ["EdgeBoxes", "Proposals"]

_FOREST = "options", "childs", "featureIds", "thresholds", "edgeBoundaries", "edgeBins"
_LONGEST = 640  # Larger images are shrunk, since EdgeBoxes' limits are in pixels.
_BLUR = 2.0  # In pixels. Finer edges are mostly texture.
_NEIGHBOURHOOD = 12.0  # In pixels. An edge counts for less if strong ones lie this near.
_FAINT = 8.0  # A Sobel response in Lab units, below which edges are not amplified.
_STRENGTH = 0.15  # Scales the normalised gradients to the range that EdgeBoxes expects.


class Proposals(NamedTuple):
    """The R proposals of one image, best first.

    Attributes:
        boxes: (R, 4) float32 XYXY, in the pixels of the original image.
        scores: (R,) float32.
    """

    boxes: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class EdgeBoxes:
    """Computes an image's proposals. It may be called from several threads at once.

    Attributes:
        count: the most proposals for one image.
        model: the file of OpenCV's structured-edge model, which is read when it is first needed.
            Without one, edges come from gradients.
    """

    count: int = 2000
    model: str = ""

    def __post_init__(self) -> None:
        if not (find_spec("cv2") and hasattr(import_module("cv2"), "ximgproc")):
            raise InputError(
                "EdgeBoxes needs OpenCV's ximgproc. Install conda-forge's py-opencv, or "
                "opencv-contrib-python in place of opencv-python."
            )
        if self.count < 1:
            raise InputError(f"ILOD.PROPOSALS.COUNT is {self.count}, but must be at least 1.")

    def __str__(self) -> str:
        if self.model and self._forest:  # Loading it refuses a missing or damaged model.
            return f"EdgeBoxes on structured edges (model {digest(self._path)[:12]})"
        return "EdgeBoxes on gradient edges"

    @property
    def _path(self) -> Path:
        return Path(self.model).expanduser()

    @cached_property
    def _forest(self) -> Any:
        import cv2

        if not self._path.is_file():
            raise InputError(f"{self.model}: no such file, which ILOD.PROPOSALS.EDGE_MODEL names.")
        try:
            stored = cv2.FileStorage(str(self._path), cv2.FILE_STORAGE_READ)
            if any(stored.getNode(key).empty() for key in _FOREST):  # OpenCV would abort.
                raise cv2.error
            return cv2.ximgproc.createStructuredEdgeDetection(str(self._path))
        except (cv2.error, SystemError) as error:
            raise InputError(f"{self.model} is not a structured-edge model of OpenCV's.") from error

    def __call__(self, pixels: np.ndarray) -> Proposals:
        """Propose boxes for an (H, W, 3) uint8 RGB image. With no edges, the image is the box."""
        import cv2

        size = np.array(pixels.shape[1::-1])
        small = np.maximum(size * min(_LONGEST / size.max(), 1), 1).round().astype(int)
        image = cv2.resize(pixels, small.tolist(), interpolation=cv2.INTER_AREA)
        edges = self._structured_edges if self.model else _gradient_edges
        search = cv2.ximgproc.createEdgeBoxes(maxBoxes=self.count)
        found, scores = search.getBoundingBoxes(*edges(image.astype(np.float32) / 255))
        if not len(found):
            return Proposals(np.array([[0, 0, *size]], np.float32), np.zeros(1, np.float32))
        corner, extent = np.hsplit(np.asarray(found), 2)
        corner = corner - 1  # OpenCV keeps MATLAB's count from 1.
        corners = np.stack([corner, corner + extent + 1], 1).clip(0, small) * size / small
        return Proposals(corners.reshape(-1, 4).astype(np.float32), scores.ravel())

    def _structured_edges(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = self._forest.detectEdges(image)
        normals = self._forest.computeOrientation(edges)
        return self._forest.edgesNms(edges, normals), normals


def _gradient_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return thin edges with strengths from 0 to 1, and their normals' angles from 0 to pi."""
    import cv2

    lab = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2Lab), (0, 0), _BLUR)
    dx, dy = cv2.Sobel(lab, cv2.CV_32F, 1, 0), cv2.Sobel(lab, cv2.CV_32F, 0, 1)
    xx, yy, xy = (np.einsum("hwc,hwc->hw", a, b) for a, b in ((dx, dx), (dy, dy), (dx, dy)))
    normals = np.arctan2(2 * xy, xx - yy) / 2 % np.pi  # Di Zenzo's gradient of a colour image.
    strength = np.sqrt(xx + yy)

    y, x = np.indices(strength.shape, np.float32)
    across, down = np.cos(normals), np.sin(normals)
    sample = partial(cv2.remap, strength, interpolation=cv2.INTER_LINEAR)
    beside = sample(x - across, y - down), sample(x + across, y + down)
    edges = _STRENGTH * strength / (cv2.GaussianBlur(strength, (0, 0), _NEIGHBOURHOOD) + _FAINT)
    return np.where(strength >= np.maximum(*beside), edges.clip(max=1), 0), normals
