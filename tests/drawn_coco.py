"""Draws a small dataset with the layout, the categories and the quirks of COCO 2017."""

import json
from itertools import count, groupby

import numpy as np
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from PIL import Image, ImageDraw

CATEGORIES = [category for category in COCO_CATEGORIES if category["isthing"]]
# The number of images and of classes in each split. Five classes have no object in val2017.
SPLITS = {"train2017": (40, 80), "val2017": (30, 75)}
SIZES = [(320, 240), (240, 320), (300, 300)]
SIDES = [(14, 28), (50, 90), (135, 190)]  # Of small, medium and large objects.
OBJECTS_PER_IMAGE = 8
CROWD_EVERY = 5  # Every fifth image also has a crowd.


def draw_coco(root):
    """Write coco/{train2017,val2017,annotations} under `root`. Each last image has no objects."""
    random, ids = np.random.default_rng(0), count(7, 13)
    (root / "coco/annotations").mkdir(parents=True)
    for split, (num_images, num_classes) in SPLITS.items():
        (root / "coco" / split).mkdir()
        images, annotations, turn = [], [], count()
        for index in range(num_images):
            image_id, (width, height) = next(ids), SIZES[index % len(SIZES)]
            blotches = random.integers(60, 160, (6, 6, 3), np.uint8)
            image = Image.fromarray(blotches).resize((width, height))
            objects = []
            if index < num_images - 1:
                if index % CROWD_EVERY == 0:
                    objects.append(draw_object(image, CATEGORIES[0], SIDES[2], random, crowd=True))
                for _ in range(OBJECTS_PER_IMAGE):
                    category = CATEGORIES[next(turn) % num_classes]
                    objects.append(draw_object(image, category, SIDES[random.integers(3)], random))
            annotations += [x | {"id": next(ids), "image_id": image_id} for x in objects]
            name = f"{image_id:012d}.jpg"
            image.save(root / "coco" / split / name)
            images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        document = {
            "info": {"description": "Drawn for ilod's tests"},
            "licenses": [],
            "images": images,
            "annotations": annotations,
            "categories": [{"id": x["id"], "name": x["name"]} for x in CATEGORIES],
        }
        (root / f"coco/annotations/instances_{split}.json").write_text(json.dumps(document))


def draw_object(image, category, sides, random, crowd=False):
    """Draw a hexagon in the category's colour, and return its annotation."""
    size = random.uniform(*sides, 2)
    corner = random.uniform(0, np.array(image.size) - size)
    hexagon = np.array([[0.25, 0], [0.75, 0], [1, 0.5], [0.75, 1], [0.25, 1], [0, 0.5]])
    polygon = (corner + hexagon * size).round(2).ravel().tolist()
    ImageDraw.Draw(image).polygon(polygon, tuple(category["color"]))
    mask = Image.new("1", image.size)
    ImageDraw.Draw(mask).polygon(polygon, 1)
    pixels = np.asarray(mask, np.uint8).ravel("F").tolist()
    segmentation = [polygon]
    if crowd:  # COCO stores a crowd as uncompressed run lengths, which start with the zeros.
        runs = [0] * bool(pixels[0]) + [len(list(run)) for _, run in groupby(pixels)]
        segmentation = {"size": [image.height, image.width], "counts": runs}
    return {
        "category_id": category["id"],
        "bbox": [*corner.round(2).tolist(), *size.round(2).tolist()],
        "area": float(np.count_nonzero(pixels)),
        "iscrowd": int(crowd),
        "segmentation": segmentation,
    }
