"""One stock detector run on a batch, with its intermediate outputs in reach.

Shapes: N images, A anchors, R regions, K classes. No shape depends on a tensor's values.
"""

import weakref
from functools import cached_property
from typing import NamedTuple

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from .backbone import BatchedBackbone, Features
from .batch import PADDING, Batch
from .boxes import area, clip, decode, take
from .heads import Predictions, RPNHead, box_heads, instance_heads
from .layers import Mode, are_equal, is_frozen
from .voting import VotingOutputLayers

__all__ = ["ModelOutputs", "Network", "PaddedDetections", "Regions"]


class Regions(NamedTuple):
    """The same number of boxes for each image, of which some may be padding."""

    boxes: Tensor  # (N, R, 4)
    valid: Tensor  # (N, R), False on padding


class PaddedDetections(NamedTuple):
    """Each image's detections, best first, in the pixels of the batch."""

    boxes: Tensor  # (N, R, 4)
    scores: Tensor  # (N, R)
    classes: Tensor  # (N, R), PADDING after the last detection


class Network:
    """The fast form of a `GeneralizedRCNN`. Build a new one when a constant weight changes.

    Args:
        model: the stock detector, whose parameters it uses.
        mode: how to compute.
        trunk_depth: how many stages the backbone's trunk has, if not those that are frozen.
    """

    def __init__(self, model: GeneralizedRCNN, mode: Mode, trunk_depth: int | None = None) -> None:
        # The model keeps this object, and a cycle would keep both, and their GPU memory, too long.
        self.model, self.kernels, self.hooked = weakref.proxy(model), mode.kernels, mode.hooked
        self.rpn = model.proposal_generator
        self.backbone = BatchedBackbone(model.backbone, mode, trunk_depth)
        self.rpn_head = None if self.rpn is None else RPNHead(self.rpn.rpn_head, mode)
        self.box_heads = box_heads(model.roi_heads, mode)
        self.instance_heads = instance_heads(model.roi_heads, self.box_heads[0], mode)
        self.strides = {name: spec.stride for name, spec in model.backbone.output_shape().items()}

    def has_trunk_of(self, other: "Network") -> bool:
        """Whether both networks make the same trunk features of a batch."""
        return are_equal(self.backbone.trunk, other.backbone.trunk) and all(
            torch.equal(getattr(self.model, name), getattr(other.model, name))
            for name in ("pixel_mean", "pixel_std")
        )

    def has_rpn_hidden_of(self, other: "Network") -> bool:
        """Whether all from the trunk to the RPN's hidden layers is frozen, and the same in both."""
        mine, theirs = self._up_to_rpn_hidden(), other._up_to_rpn_hidden()
        return bool(mine) and is_frozen(mine) and are_equal(mine, theirs)

    def _up_to_rpn_hidden(self) -> nn.ModuleList:
        if self.rpn_head is None or self.rpn_head.hidden is None or self.hooked:
            return nn.ModuleList()
        return nn.ModuleList([self.model.backbone, self.rpn.rpn_head.conv])

    def rpn_hidden(self, features: Features) -> list[Tensor]:
        """Return each level's (N, D, H, W) output of the hidden layers of a standard RPN head."""
        assert self.rpn_head is not None and self.rpn_head.hidden is not None
        return [self.rpn_head.hidden(features[name]) for name in self.rpn.in_features]

    def test_settings(self) -> str:
        """Describe the thresholds and counts that detection follows, which a user may change."""
        owners = [self.box_heads[-1].predictor, self.rpn or self.model]
        signs = "test_", "nms_", "min_box_size"
        items = (item for owner in owners for item in vars(owner).items())
        return repr([item for item in items if any(sign in item[0] for sign in signs)])

    def normalize(self, batch: Batch) -> Tensor:
        """Return the backbone's (N, 3, H, W) input, which is zero on the padding."""
        # Whole rows at a time: broadcasting over the three channels of a pixel does not vectorise.
        count, _, height, width = batch.pixels.shape
        rows = batch.pixels.movedim(1, -1).flatten(2)
        mean, std = (
            x.flatten().repeat(width) for x in (self.model.pixel_mean, self.model.pixel_std)
        )
        across = torch.arange(3 * width, device=rows.device) < 3 * batch.sizes[:, :1]
        down = torch.arange(height, device=rows.device) < batch.sizes[:, 1:]
        rows = (rows - mean).mul_((across / std)[:, None]).mul_(down.float()[..., None])
        return rows.to(self.kernels.dtype).view(count, height, width, 3).movedim(-1, 1)

    def trunk_features(self, batch: Batch) -> Features:
        """Return the output of the backbone's trunk: the batch's own, or else computed."""
        given = {name: x.to(self.kernels.dtype) for name, x in batch.trunk_features.items()}
        return given or self.backbone.run_trunk(self.normalize(batch))


class ModelOutputs:
    """What one model makes of a batch.

    Args:
        network: the model's fast form.
        batch: the images.
        features: the backbone's (N, C, H, W) maps by name, on which this runs the RPN's head.
        rpn_hidden: the result of `Network.rpn_hidden`, if that has been computed already.

    Attributes:
        objectness, deltas: the RPN's (N, A) logits and (N, A, 4) deltas for each level. Both are
            empty if the model has no RPN.
    """

    def __init__(
        self,
        network: Network,
        batch: Batch,
        features: Features,
        rpn_hidden: list[Tensor] | None = None,
    ) -> None:
        self.network, self.batch, self.features = network, batch, features
        self.objectness: list[Tensor] = []
        self.deltas: list[Tensor] = []
        if network.rpn_head is not None:
            self._rpn_maps = [features[name] for name in network.rpn.in_features]
            self.objectness, self.deltas = network.rpn_head(self._rpn_maps, rpn_hidden)

    @property
    def num_classes(self) -> int:
        """The number of classes, without background."""
        return self.network.model.roi_heads.num_classes

    @property
    def num_stages(self) -> int:
        """The number of box heads, which is more than one only in a cascade."""
        return len(self.network.box_heads)

    @cached_property
    def anchors(self) -> list[Tensor]:
        """The (A, 4) anchors of each level.

        They are the anchor generator's, but Detectron2's main computes those on the host, and a
        CUDA graph cannot hold the copy to the device.
        """
        generator, anchors = self.network.rpn.anchor_generator, []
        if self.network.hooked:
            return [boxes.tensor for boxes in generator(self._rpn_maps)]
        levels = zip(self._rpn_maps, generator.strides, generator.cell_anchors, strict=True)
        for features, stride, cell in levels:
            y, x = (torch.arange(n, device=cell.device) for n in features.shape[-2:])
            y, x = torch.meshgrid(y, x, indexing="ij")
            shifts = (torch.stack([x, y, x, y], -1) + float(generator.offset)) * stride
            anchors.append((shifts.view(-1, 1, 4) + cell).view(-1, 4))
        return anchors

    @cached_property
    def feature_masks(self) -> dict[str, Tensor]:
        """(N, H, W) flags for each feature map, which are False on the padding."""
        strides = self.network.strides
        return {name: self.batch.mask(x.shape, strides[name]) for name, x in self.features.items()}

    @cached_property
    def anchor_masks(self) -> list[Tensor]:
        """(N, A) flags for each level, which are False where an anchor's cell is padding."""
        rpn = self.network.rpn
        levels = zip(rpn.in_features, rpn.anchor_generator.num_anchors, strict=True)
        return [
            self.feature_masks[x][..., None].expand(-1, -1, -1, n).flatten(1) for x, n in levels
        ]

    @cached_property
    def training_proposals(self) -> Regions:
        """The proposals that the box head's regions are sampled from."""
        return self.proposals(training=True)

    @torch.no_grad()
    def proposals(self, training: bool = False, count: int | None = None) -> Regions:
        """Return the RPN's proposals, or the precomputed ones, best first.

        Args:
            training: whether the RPN's counts for training apply, or those for testing.
            count: how many to keep of each image, if not the RPN's own count.
        """
        rpn = self.network.rpn
        if rpn is None:
            boxes = self.batch.proposals[:, :count]
            return Regions(boxes, area(boxes) > 0)
        is_usual = not training and count is None
        found = self._test_proposals if is_usual else self._propose(training, count)
        return Regions(found.boxes, found.classes >= 0)

    @cached_property
    def _test_proposals(self) -> PaddedDetections:
        return self._propose(False, None)

    def _propose(self, training: bool, count: int | None) -> PaddedDetections:
        """Return the RPN's proposals, with their objectness logits and their levels as classes."""
        rpn, levels = self.network.rpn, []
        for level, (anchors, logits, deltas) in enumerate(
            zip(self.anchors, self.objectness, self.deltas, strict=True)
        ):
            scores, best = logits.topk(min(rpn.pre_nms_topk[training], len(anchors)), sorted=False)
            boxes = decode(anchors[best], take(deltas, best), rpn.box2box_transform)
            levels.append((boxes, scores, torch.full_like(best, level)))
        boxes, scores, groups = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
        boxes = clip(boxes, self.batch.sizes)
        usable = (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(-1) & scores.isfinite()
        count = count or rpn.post_nms_topk[training]
        return self._suppress(boxes, scores, groups, usable, rpn.nms_thresh, count)

    def classify(self, boxes: Tensor, stage: int = 0) -> Predictions:
        """Run the box head, or that of a cascade's `stage`, on (N, R, 4) boxes."""
        return self.network.box_heads[stage](self.features, boxes)

    def refine(self, boxes: Tensor, deltas: Tensor, stage: int) -> Tensor:
        """Return the (N, R, 4) boxes that a cascade's `stage` makes of `boxes` for the next."""
        transform = self.network.box_heads[stage].predictor.box2box_transform
        return clip(decode(boxes, deltas.detach(), transform), self.batch.sizes).nan_to_num()

    def instance_logits(self, boxes: Tensor) -> dict[str, Tensor]:
        """Return the (N, R, C, M, M) logits of any "mask" and "keypoint" heads on some boxes."""
        heads = self.network.instance_heads
        return {kind: head(self.features, boxes) for kind, head in heads.items()}

    @torch.no_grad()
    def detect(
        self,
        regions: Regions | None = None,
        threshold: float | None = None,
        nms_threshold: float | None = None,
        count: int | None = None,
    ) -> PaddedDetections:
        """Return the final detections. Whatever is not given follows the model's test settings.

        Args:
            regions: the proposals to classify. If they are given, only the box head counts.
            threshold: the score that a detection must exceed.
            nms_threshold: the IoU above which a detection suppresses a worse one of its class.
            count: how many detections to keep of each image.
        """
        predictor = self.network.box_heads[-1].predictor
        votes = regions is None and isinstance(predictor, VotingOutputLayers)
        regions = self.proposals() if regions is None else regions
        threshold = predictor.test_score_thresh if threshold is None else threshold
        nms_threshold = predictor.test_nms_thresh if nms_threshold is None else nms_threshold
        boxes, by_stage = regions.boxes, []
        for stage in range(self.num_stages):
            logits, deltas, _ = self.classify(boxes, stage)
            by_stage.append(logits.softmax(-1)[..., :-1])
            boxes = self.refine(boxes, deltas, stage) if stage + 1 < self.num_stages else boxes
        scores = torch.stack(by_stage).mean(0)
        scores = predictor.rescore(scores, self._test_proposals.scores) if votes else scores
        boxes = decode(
            boxes[:, :, None], deltas.unflatten(-1, (-1, 4)), predictor.box2box_transform
        )
        usable = (scores > threshold) & regions.valid[..., None] & boxes.isfinite().all(-1)
        every = clip(boxes.expand(*scores.shape, 4).flatten(1, 2), self.batch.sizes)
        classes = torch.arange(scores.shape[-1], device=scores.device).expand(scores.shape)
        count = count or predictor.test_topk_per_image
        found = self._suppress(
            every, scores.flatten(1), classes.flatten(1), usable.flatten(1), nms_threshold, count
        )
        if not votes:
            return found
        voters = (
            clip(boxes[:, :, 0], self.batch.sizes).nan_to_num(),
            scores * regions.valid[..., None],
        )
        return found._replace(boxes=predictor.vote(found.boxes, found.classes, *voters))

    def _suppress(
        self,
        boxes: Tensor,
        scores: Tensor,
        groups: Tensor,
        usable: Tensor,
        threshold: float,
        count: int,
    ) -> PaddedDetections:
        """Keep the best `count` usable boxes after NMS in each group, or all if it is negative."""
        scores, order = torch.where(usable, scores, -torch.inf).sort(descending=True, stable=True)
        boxes, groups = take(boxes, order), torch.where(usable, groups, PADDING).gather(1, order)
        count = min(count, order.shape[1]) if count >= 0 else order.shape[1]
        kept = self.network.kernels.nms(boxes, groups, threshold, count)
        found, kept = kept >= 0, kept.clamp(min=0)
        return PaddedDetections(
            torch.where(found[..., None], take(boxes, kept), 0),
            torch.where(found, scores.gather(1, kept), 0),
            torch.where(found, groups.gather(1, kept), PADDING),
        )
