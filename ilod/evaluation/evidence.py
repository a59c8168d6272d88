"""What an AP rests on: the number of objects, and a 95% confidence interval.

The interval covers the choice of test images, not the luck of a training. It is a jackknife over
blocks of images, since the objects of an image, or of a clip, are not independent. A few objects
can agree by chance, so it is never narrower than Wilson's interval for a share of that many.

Shapes: K classes, J blocks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from .ap import ClassMatches, Metric

__all__ = ["Jackknife"]

_BLOCKS = 20
_Z = 1.96


class Jackknife:
    """The APs of some classes, with and without each block of images.

    Attributes:
        ap: each metric's (K,) values in percent; NaN for a class with no object.
    """

    def __init__(
        self, matches: Sequence[ClassMatches], metrics: Mapping[str, Metric], groups: np.ndarray
    ) -> None:
        """Compute every AP.

        Args:
            matches: the matched detections of each class.
            metrics: the kinds of AP, by name.
            groups: a number for each image, which near-duplicates share.
        """
        self.matches = matches
        self.blocks = np.unique(groups, return_inverse=True)[1] % _BLOCKS
        self.ap = {
            name: np.array([own.average_precision(metric) for own in matches])
            for name, metric in metrics.items()
        }
        count = self.blocks.max(initial=0) + 1
        self._without = {name: np.zeros((count, len(matches))) for name in metrics}  # (J, K)
        for block, index in np.ndindex(count, len(matches)):
            rest = matches[index].within(self.blocks != block)
            for name, metric in metrics.items():
                own = rest.average_precision(metric) if len(rest.objects) else self.ap[name][index]
                self._without[name][block, index] = own

    def of(self, classes: Sequence[int]) -> dict[str, Any]:
        """Describe the mean over some classes.

        Returns:
            The number of "objects", that of the "images" that have any, and each metric's lower
            and upper bound under "intervals".
        """
        classes = [index for index in classes if len(self.matches[index].objects)]
        if not classes:
            return {"objects": 0, "images": 0, "intervals": {}}
        objects = np.concatenate([self.matches[index].objects for index in classes])
        blocks = len(np.unique(self.blocks[objects]))
        return {
            "objects": len(objects),
            "images": len(np.unique(objects)),
            "intervals": {name: self._interval(name, classes, blocks) for name in self.ap},
        }

    def _interval(self, name: str, classes: list[int], blocks: int) -> list[float]:
        if blocks < 2:
            return [0.0, 100.0]
        share, without = self.ap[name][classes] / 100, self._without[name][:, classes].mean(1) / 100
        jackknife = stdtrit(blocks - 1, 0.975) * np.sqrt((len(without) - 1) * without.var())

        weight = _Z**2 / np.array([len(self.matches[index].objects) for index in classes])
        shift = weight * (0.5 - share) / (1 + weight)
        reach = np.sqrt(weight * (share * (1 - share)).clip(0) + weight**2 / 4) / (1 + weight)
        wilson = np.linalg.norm([reach - shift, reach + shift], axis=1) / len(classes)
        bounds = share.mean() + np.maximum(wilson, jackknife) * (-1, 1)
        return (100 * bounds.clip(0, 1)).tolist()
