#!/usr/bin/env python
"""Time the frozen trunk on a CPU, beside timm's own forward pass at its best precision.

Both sides get the same number of patches: those of a 512x384 image.
"""

import sys
from pathlib import Path
from typing import Any

import timm
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod.registration  # noqa: F401
from benchmarks.measure import side_by_side
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.modeling.meta_arch import build_incremental

ROWS, COLUMNS = 24, 32


@torch.no_grad()
def main() -> None:
    cfg = load_config(SHIPPED / "recipes/frozen.yaml", sys.argv[1:])
    model = build_incremental(changed(cfg, {"MODEL.DEVICE": "cpu"})).eval()
    image = torch.randint(256, (3, 16 * ROWS, 16 * COLUMNS), dtype=torch.uint8)
    runs = {"ilod": lambda _: model.collate([{"image": image}])}
    for dtype in torch.float32, torch.bfloat16:
        peer: Any = timm.create_model(cfg.MODEL.VIT.NAME, True, dynamic_img_size=True)
        peer.eval().to(dtype)
        side = peer.patch_embed.patch_size[0]
        pixels = torch.randn(1, 3, side * ROWS, side * COLUMNS, dtype=dtype)
        runs[f"timm in {dtype}"] = lambda _, x=pixels, peer=peer: peer.forward_features(x)  # type: ignore[misc]
    times = side_by_side(list(runs.values()), [None], calls=2, rounds=5)
    for name, milliseconds in zip(runs, times, strict=True):
        print(f"{name}: {milliseconds:.0f} ms")
    print(f"{min(times[1:]) / times[0]:.2f}x on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
