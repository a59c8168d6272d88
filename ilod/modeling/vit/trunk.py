"""A pretrained vision transformer from timm, as the frozen trunk of a backbone.

Shapes: N images, T tokens, D channels of a token, H and W the sides of the grid of patches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor

from ...errors import InputError
from ..backbone import Features
from ..layers import Mode, Plain
from .cpu_block import fast_block

__all__ = ["STRIDE", "ViTTrunk"]

STRIDE = 16  # Detectron2's poolers need a power of two, so every model's patches are resampled.


class ViTTrunk(Backbone):
    """Maps images to the layer-normed patch tokens of some blocks, as one map for each block.

    Args:
        name: a `VisionTransformer` of timm. It is built without weights.
        blocks: the indices of the blocks to read. Negative ones count from the end.
        pixel_mean, pixel_std: how the detector has normalised its RGB input, on a scale to 255.
    """

    capturable = channels_last = True
    per_image = True  # Attention would carry a batch's padding into every token.

    def __init__(
        self,
        name: str,
        blocks: Sequence[int],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
    ) -> None:
        import timm  # Slow to import, and no other detector needs it.

        super().__init__()
        if not timm.is_model(name):
            raise InputError(f"MODEL.VIT.NAME is {name!r}, which is not one of timm's models.")
        with torch.device("meta"):
            own: Any = timm.create_model(name, num_classes=0)
        if type(own) is not timm.models.VisionTransformer or own.pos_embed is None:
            raise InputError(
                f"MODEL.VIT.NAME is {name!r}, which is not a plain VisionTransformer with learnt "
                "position embeddings, as DINOv2, DeiT, MAE and CLIP are."
            )
        if not all(-len(own.blocks) <= index < len(own.blocks) for index in blocks):
            raise InputError(f"MODEL.VIT.BLOCKS is {blocks}, but {name} has {len(own.blocks)}.")
        self.blocks = [index % len(own.blocks) for index in blocks]
        side = STRIDE * own.patch_embed.grid_size[0]
        self.vit: Any = timm.create_model(name, num_classes=0, patch_size=STRIDE, img_size=side)
        self.requires_grad_(False).eval()

        mean, std = (
            255 * torch.tensor(vars(own)["pretrained_cfg"][key]) for key in ("mean", "std")
        )
        scale, shift = torch.tensor(pixel_std) / std, (torch.tensor(pixel_mean) - mean) / std
        self.register_buffer("scale", scale.view(3, 1, 1), persistent=False)
        self.register_buffer("shift", shift.view(3, 1, 1), persistent=False)

    def load_pretrained(self, state: dict[str, Tensor], name: str) -> None:
        """Load a timm checkpoint, whose patch embedding timm resamples. `name` is for messages."""
        from timm.models.vision_transformer import checkpoint_filter_fn

        state = {key: x for key, x in state.items() if not key.startswith("head.")}
        # The resampling's last bits follow the number of threads, and would split the cache.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            self.vit.load_state_dict(checkpoint_filter_fn(state, self.vit))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{name} does not hold the weights of MODEL.VIT.NAME.") from error
        finally:
            torch.set_num_threads(threads)

    def train(self, mode: bool = True) -> "ViTTrunk":
        """Stay in evaluation mode, since the trunk is frozen."""
        return super().train(False)

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Describe the map of each block that is read, in the order of `blocks`."""
        shape = ShapeSpec(channels=self.vit.embed_dim, stride=STRIDE)
        return {f"block{index}": shape for index in self.blocks}

    def forward(self, images: Tensor) -> Features:
        """Map normalised (N, 3, 16 H, 16 W) images to (N, D, H, W) maps."""
        return self._run(self.vit.blocks, images)

    def fast_form(self, mode: Mode) -> Callable[[Tensor], Features]:
        """Return a function that computes `forward` for one image, faster on a CPU."""
        if not self.scale.is_cpu:
            return Plain(self, mode)
        return partial(self._run, [fast_block(x, mode.kernels.dtype) for x in self.vit.blocks])

    def _run(self, blocks: Sequence[Callable], images: Tensor) -> Features:
        vit = self.vit
        patches = vit.patch_embed.proj(images.float() * self.scale + self.shift)
        height, width = patches.shape[2:]
        # The position embedding may cover the class and register tokens too, before the patches.
        extra = vit.num_prefix_tokens
        covered = 0 if vit.no_embed_class else extra
        rows, columns = vit.patch_embed.grid_size
        grid = vit.pos_embed[0, covered:].reshape(rows, columns, -1).permute(2, 0, 1)
        grid = _resampling(rows, height, grid) @ grid @ _resampling(columns, width, grid).t()
        tokens = vit.patch_embed.norm(patches.flatten(2).transpose(1, 2)) + grid.flatten(1).t()
        if extra:
            prefix = torch.cat([x for x in (vit.cls_token, vit.reg_token) if x is not None], 1)
            prefix = prefix + vit.pos_embed[:, :covered] if covered else prefix
            tokens = torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], 1)
        tokens, maps = vit.norm_pre(tokens), {}
        for index in range(max(self.blocks) + 1):
            tokens = blocks[index](tokens)
            if index in self.blocks:
                own = vit.norm(tokens) if index == len(blocks) - 1 else tokens
                own = F.layer_norm(own[:, extra:], (vit.embed_dim,))
                maps[index] = own.reshape(-1, height, width, vit.embed_dim).permute(0, 3, 1, 2)
        return {f"block{index}": maps[index] for index in self.blocks}


def _resampling(source: int, target: int, like: Tensor) -> Tensor:
    """Return the (target, source) weights of antialiased bicubic resampling, as timm does it.

    They are written out because ONNX has no such operator that PyTorch can export.
    """
    wanted = torch.arange(target, device=like.device) + 0.5
    scale = source / torch.ones_like(wanted).sum()  # A tensor, so that a trace follows the size.
    given = torch.arange(source, device=like.device) + 0.5
    x = ((given - scale * wanted[:, None]) / scale.clamp(min=1)).abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2))
    return weights / weights.sum(1, keepdim=True)
