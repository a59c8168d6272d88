#!/usr/bin/env python
"""Time the frozen trunk on a CPU, beside timm's own forward pass at its best precision.

Both sides get the same number of patches: those of 512x384 images, four at once as in training, and
then one alone. timm takes the four as a batch or in turn, whichever is faster.
"""

import sys
from pathlib import Path
from typing import Any

import timm
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod.registration  # noqa: F401
from benchmarks.measure import Runner, side_by_side
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.modeling.meta_arch import build_incremental

IMAGES, ROWS, COLUMNS = 4, 24, 32


def in_batches(peer: Any, pixels: torch.Tensor, size: int) -> Runner:
    return lambda count: [peer.forward_features(x) for x in pixels[:count].split(size)]


@torch.no_grad()
def main() -> None:
    cfg = load_config(SHIPPED / "recipes/frozen.yaml", sys.argv[1:])
    model = build_incremental(changed(cfg, {"MODEL.DEVICE": "cpu"})).eval()
    images = torch.randint(256, (IMAGES, 3, 16 * ROWS, 16 * COLUMNS), dtype=torch.uint8)
    runs: dict[str, Runner] = {"ilod": lambda n: model.collate([{"image": x} for x in images[:n]])}
    for dtype in torch.float32, torch.bfloat16:
        peer: Any = timm.create_model(cfg.MODEL.VIT.NAME, True, dynamic_img_size=True)
        side = peer.eval().to(dtype).patch_embed.patch_size[0]
        pixels = torch.randn(IMAGES, 3, side * ROWS, side * COLUMNS, dtype=dtype)
        for size in 1, IMAGES:
            runs[f"timm in {dtype}, batches of {size}"] = in_batches(peer, pixels, size)
    for count in IMAGES, 1:
        times = side_by_side(list(runs.values()), [count], calls=1, rounds=5)
        for name, milliseconds in zip(runs, times, strict=True):
            print(f"{name}: {milliseconds / count:.0f} ms an image")
        ratio = min(times[1:]) / times[0]
        print(f"{count} at once: {ratio:.2f}x on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
