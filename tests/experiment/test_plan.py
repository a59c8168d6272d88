import pytest

from ilod.config.loading import SHIPPED, load_config
from ilod.experiment.plan import plan

NAMES = ["19+1", "15+5", "10+10", "15+1x5", "10+2x5", "5+5x3"]


@pytest.mark.parametrize("folder", ["paper", "quick", "voc", "voc/tune"])
@pytest.mark.parametrize("name", NAMES)
def test_shipped_configs_run_the_protocol_that_they_are_named_for(folder, name):
    trainings = plan(load_config(SHIPPED / folder / f"{name}.yaml"))
    train, test = ("train", "val") if folder == "voc/tune" else ("trainval", "test")
    assert (*trainings[1].cfg.DATASETS.TRAIN, *trainings[1].cfg.DATASETS.TEST) == (
        f"voc_2007_{train}_{name}_step1",
        f"voc_2007_{test}_{name}_step1",
    )
    assert trainings[-1].cfg.MODEL.ROI_HEADS.NUM_CLASSES == 20


@pytest.mark.parametrize(("name", "iterations"), [("19+1", 10000), ("15+5", 40000)])
def test_the_papers_schedule_and_ablation(name, iterations):
    base, step = plan(load_config(f"configs/paper/{name}.yaml"))
    assert (base.cfg.SOLVER.BASE_LR, base.cfg.SOLVER.MAX_ITER) == (0.001, 40000)
    assert (0.0001, iterations) == (step.cfg.SOLVER.BASE_LR, step.cfg.SOLVER.MAX_ITER)
    ablated = plan(load_config(f"configs/paper/{name}_no_feature.yaml"))
    assert ablated[0].folder == base.folder
    assert ablated[1].folder != step.folder
    assert ablated[1].cfg.ILOD.DISTILL.FEATURE_WEIGHT == 0
