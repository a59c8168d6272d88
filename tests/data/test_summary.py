import json
from pathlib import Path

import pytest

from ilod import InputError
from ilod.data import Dataset, Problem, load_dataset
from ilod.data.summary import summarize


@pytest.fixture
def dataset():
    def box(category, side, difficult=0, iscrowd=0):
        flags = {"difficult": difficult, "iscrowd": iscrowd}
        return {"bbox": [0.0, 0.0, side, side], "category_id": category, **flags}

    images = [
        [box(0, 10), box(0, 40), box(1, 100), box(1, 20, difficult=1)],
        [box(0, 50, iscrowd=1), box(1, 30)],
        [],
    ]
    records = [
        {"file_name": f"{i}.jpg", "width": 100 * i, "height": 100, "annotations": annotations}
        for i, annotations in enumerate(images, 1)
    ]
    problems = [Problem("1.xml", "box clipped", "object 1")]
    return Dataset(["cat", "dog", "owl"], records, problems, "voc", Path("pets"), None)


def test_counts(dataset):
    summary = json.loads(json.dumps(summarize(dataset), allow_nan=False))
    assert (summary["images"], summary["background_images"], summary["boxes"]) == (3, 1, 6)
    assert summary["classes"]["cat"] == {
        **{"images": 2, "boxes": 3, "difficult": 0, "crowd": 1},
        "box_sizes": {"min": 10, "median": 40, "max": 50, "small": 1, "medium": 2, "large": 0},
    }
    assert summary["classes"]["owl"]["box_sizes"]["median"] is None
    assert summary["image_sizes"]["width"] == {"min": 100, "median": 200, "max": 300}
    assert summary["problem_counts"] == {"box clipped": 1}
    assert summary["problems"] == [{"file": "1.xml", "kind": "box clipped", "detail": "object 1"}]


def test_new_classes(dataset):
    summary = summarize(dataset, [" CAT"])
    assert (summary["new"], summary["images"], summary["total_images"]) == (["cat"], 1, 3)
    assert (summary["missing_objects"], summary["missing_percent"]) == (2, 50)
    assert summary["without_difficult"]["missing_percent"] == 33.33
    assert summarize(dataset, ["owl"])["missing_percent"] == 0
    with pytest.raises(InputError, match=r"no class 'cow'\. Classes: cat, dog, owl"):
        summarize(dataset, ["cow"])


def test_figures_of_the_paper(reference, unpacked):
    facts = json.loads(reference("voc2007-facts.json").read_text())["section_6_5"]["classes"]
    dataset = load_dataset(unpacked("voc2007-labels"), "trainval", require_images=False)
    for name, expected in facts.items():
        summary = summarize(dataset, [name])
        assert expected["difficult_included"].items() <= summary.items()
        assert summary["without_difficult"] == expected["difficult_excluded"]
