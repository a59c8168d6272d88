import numpy as np
from PIL import Image

from ilod.evaluation.detections import Detections, GroundTruth
from ilod.evaluation.matching import Matching
from ilod.report.examples import crop, save_examples


def test_each_kind_is_cut_from_its_own_place(tmp_path):
    image, colours = Image.new("RGB", (500, 60)), ["#ff0000", "#00ff00", "#0000ff", "#ffffff"]
    boxes = np.array([[x, 10, x + 40, 50] for x in (10, 110, 210, 310)], float)
    for box, colour in zip(boxes.astype(int).tolist(), colours, strict=True):
        image.paste(colour, box)
    image.save(tmp_path / "a.png")
    flags = np.zeros((2, 3), bool)
    objects = GroundTruth(np.zeros(3, int), np.array([1, 1, 0]), boxes[:3], *flags)
    found = Detections(np.zeros(4, int), np.array([1, 0, 1, 1]), boxes, np.array([9, 8, 7, 6]) / 10)
    records, matching = [{"file_name": tmp_path / "a.png"}], Matching.of(found, objects)
    examples = save_examples(tmp_path, records, matching, ["cat", "fox", "owl"], ["fox", "owl"])
    assert [(x.name, x.kind, x.score, x.other) for x in examples] == [
        ("fox", "right", 0.9, None),
        ("fox", "missed", None, "cat"),
        ("fox", "false", 0.7, "cat"),
        ("fox", "false", 0.6, None),
    ]
    centres = [Image.open(tmp_path / x.image).getpixel((96, 96)) for x in examples]
    assert np.allclose(centres, [image.getpixel((x + 20, 30)) for x in boxes[:, 0]], atol=8)


def test_nothing_is_drawn_on_the_object():
    image = Image.new("RGB", (300, 200))
    image.paste("white", (0, 20, 60, 50))
    tile = np.asarray(crop(image, np.array([0, 20, 60, 50]), "#ff0000"))
    rows, columns = np.nonzero((tile == (255, 0, 0)).all(2))
    inside = tile[rows.min() + 4 : rows.max() - 3, 2 : columns.max() - 3]
    assert inside.shape[1] > 120 and inside.min() > 200
