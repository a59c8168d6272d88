import pytest

from ilod import InputError
from ilod.config.loading import default_config, load_config, merge


@pytest.mark.parametrize(
    ("pairs", "epochs"),
    [
        ([], (8, 6)),
        (["SOLVER.MAX_ITER", "5"], (0, 6)),
        (["SOLVER.MAX_ITER", "5", "ILOD.SOLVER.EPOCHS", "2"], (2, 6)),
        (["SOLVER.MAX_ITER", "5", "ILOD.STEP", "1"], (0, 0)),
        (["ILOD.INCREMENT.MAX_ITER", "5"], (8, 0)),
    ],
)
def test_iterations_on_the_command_line_are_exact(pairs, epochs):
    ilod = load_config("configs/recipes/small.yaml", pairs).ILOD
    assert epochs == (ilod.SOLVER.EPOCHS, ilod.INCREMENT.EPOCHS)


def test_a_value_takes_the_type_of_its_default():
    merge(cfg := default_config(), {"SOLVER.BASE_LR": "1", "SOLVER.STEPS": [3, 4]}, "test")
    assert (repr(cfg.SOLVER.BASE_LR), cfg.SOLVER.STEPS) == ("1.0", (3, 4))
    with pytest.raises(InputError, match=r"test: SOLVER\.BASE_LR is \[1\], but takes"):
        merge(cfg, {"SOLVER.BASE_LR": [1]}, "test")
