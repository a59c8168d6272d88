import hashlib
import json
from pathlib import Path

import pytest

import tiny
from ilod.cli.train_net import main
from ilod.data.loaders import registered_records
from ilod.experiment.plan import plan
from ilod.experiment.provenance import from_version_1


def version_1_digest(datasets):
    """Hash some registered datasets as version 0.1.0 did."""
    records, total = registered_records(datasets), hashlib.sha256()
    for record in records:
        content = Path(record["file_name"]).read_bytes()
        described = json.dumps([len(content), record["annotations"]], sort_keys=True, default=repr)
        total.update(content[:16384] + described.encode())
    return f"{len(records)} pictures with hash {total.hexdigest()[:12]}"


def test_a_finished_version_1_run_stands_unless_its_data_changed(scenes, tmp_path, capsys):
    values = {"SOLVER.MAX_ITER": 1, "ILOD.PROTOCOL.INCREMENTS": [3, 2]}
    arguments = ["--config-file", tiny.protocol_file(tmp_path, scenes, values)]
    main([*arguments, "OUTPUT_DIR", str(tmp_path)])

    old = json.loads((path := tmp_path / "step1/training.json").read_text())
    del old["format_version"]
    old["the method's code"] = ""
    old["the data"] = version_1_digest(["scenes_trainval_3+2_step1"])
    path.write_text(json.dumps(old))
    main([*arguments, "OUTPUT_DIR", str(tmp_path)])
    assert "Step 1 (faster_ilod): already in" in capsys.readouterr().err

    path.write_text(json.dumps(old | {"the data": "12 pictures with hash 000000000000"}))
    with pytest.raises(SystemExit, match="the data was"):
        main([*arguments, "OUTPUT_DIR", str(tmp_path)])


def test_a_version_1_digest_covers_the_masks_that_a_box_model_no_longer_reads(synthetic_coco):
    values = {"DATASET": str(synthetic_coco / "coco"), "TRAIN_SPLIT": "train2017"}
    values |= {"TEST_SPLIT": "val2017", "INCREMENTS": [70, 10]}
    values = {f"ILOD.PROTOCOL.{key}": value for key, value in values.items()}
    cfg = plan(tiny.config(values=values))[0].cfg
    assert "segmentation" in registered_records(cfg.DATASETS.TRAIN)[0]["annotations"][0]
    stored = {"the data": version_1_digest(cfg.DATASETS.TRAIN)}
    assert from_version_1(stored, {"the data": "today's"}, cfg) == {"the data": "today's"}
