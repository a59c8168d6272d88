import json
import shutil

import pytest

from ilod import InputError
from ilod.commands.training_data import prepare_training_data


def test_other_labels_are_withheld_and_background_is_kept(synthetic_coco, tmp_path):
    data = shutil.copytree(synthetic_coco / "coco", tmp_path / "coco")
    file = data / "annotations/instances_train2017.json"
    document = json.loads(file.read_text())
    document["categories"].append({"id": 99, "name": "creatures"})
    file.write_text(json.dumps(document))

    prepared = prepare_training_data(data, old_classes=["Car"], classes=["dog", "cat"])
    assert prepared.class_names == ["Car", "dog", "cat"]
    assert {box["category_id"] for x in prepared.train for box in x["annotations"]} == {1, 2}
    assert sum(not record["annotations"] for record in prepared.train) == 1
    assert {box["category_id"] for x in prepared.val for box in x["annotations"]} == {0, 1, 2}
    assert prepare_training_data(data).ignored == ["creatures"]
    with pytest.raises(InputError, match="no box to learn 'creatures'"):
        prepare_training_data(data, classes=["creatures", "car"])
