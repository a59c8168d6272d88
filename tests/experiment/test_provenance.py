import hashlib
import json
import linecache
import sys
from pathlib import Path
from types import ModuleType

import pytest

import tiny
from ilod import losses
from ilod.cli.train_net import main
from ilod.data.loaders import registered_records
from ilod.experiment.method_code import code_digest
from ilod.methods import completion, faster_ilod, get_method

CELL = """
import ilod
SCALE = 2
def helper(x):
    return SCALE * x
class Mine(ilod.Method):
    WEIGHT = 0.5
    def losses(self, step, power=3):
        return {name: helper(x) for name, x in super().losses(step).items()}
"""


@pytest.mark.parametrize("has_source", [False, True])
def test_a_notebooks_method_is_what_it_computes(monkeypatch, has_source):
    def digest(cell):
        monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
        name = f"<cell {hash(cell)}>"
        if has_source:  # As IPython keeps it.
            monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), vars(notebook))
        return code_digest(notebook.Mine)

    documented = CELL.replace("(x):\n", '(x):\n    """Scale."""\n\n    # Why.\n')
    assert digest(documented.replace("Method):", 'Method):\n    """Mine."""')) == digest(CELL)
    changes = ("= 2", "= 4"), ("SCALE *", "SCALE +"), ("0.5", "0.6"), ("=3", "=1")
    assert len({digest(CELL), *(digest(CELL.replace(*pair)) for pair in changes)}) == 5


def test_a_built_in_methods_constants_and_losses_count(monkeypatch):
    digests = [code_digest(get_method("completion"))]
    for owner, name, value in [
        (completion, "PADDING", -3),
        (completion, "teacher_cross_entropy", losses.embedding_distillation),
        (faster_ilod, "feature_distillation", losses.embedding_distillation),
    ]:
        monkeypatch.setattr(owner, name, value)
        digests.append(code_digest(get_method("completion")))
    assert len(set(digests)) == 4


def test_a_finished_version_1_run_stands_unless_its_data_changed(scenes, tmp_path, capsys):
    values = {"SOLVER.MAX_ITER": 1, "ILOD.PROTOCOL.INCREMENTS": [3, 2]}
    arguments = ["--config-file", tiny.protocol_file(tmp_path, scenes, values)]
    main([*arguments, "OUTPUT_DIR", str(tmp_path)])

    records, total = registered_records(["scenes_trainval_3+2_step1"]), hashlib.sha256()
    for record in records:  # As version 0.1.0 did.
        content = Path(record["file_name"]).read_bytes()
        described = json.dumps([len(content), record["annotations"]], sort_keys=True, default=repr)
        total.update(content[:16384] + described.encode())
    old = json.loads((path := tmp_path / "step1/training.json").read_text())
    del old["format_version"]
    old["the method's code"] = ""
    old["the data"] = f"{len(records)} pictures with hash {total.hexdigest()[:12]}"
    path.write_text(json.dumps(old))
    main([*arguments, "OUTPUT_DIR", str(tmp_path)])
    assert "Step 1 (faster_ilod): already in" in capsys.readouterr().err

    path.write_text(json.dumps(old | {"the data": "12 pictures with hash 000000000000"}))
    with pytest.raises(SystemExit, match="the data was"):
        main([*arguments, "OUTPUT_DIR", str(tmp_path)])
