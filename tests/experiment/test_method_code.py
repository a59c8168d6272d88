import linecache
import sys
from types import ModuleType

import pytest

from ilod import losses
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
