import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, GeneralizedRCNN
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead

import tiny
from architectures import FLAT
from ilod import Detector, IncrementalTrainer, InputError, Method, register_method
from ilod.checkpoint.model_folder import ModelFolder
from ilod.checkpoint.weights import read_checkpoint
from ilod.commands.demo.scenes import CLASSES
from ilod.config.keys import changed
from ilod.data.catalog import Source, register_split
from ilod.data.protocol import Protocol
from ilod.data.seen import seen_by
from ilod.engine import solver


@pytest.fixture
def cfg(tmp_path, scenes):
    """A step from three classes to five, from a stock checkpoint. NUM_CLASSES is left alone."""
    protocol, source = Protocol(CLASSES, [3, 2]), Source.find(str(scenes))
    values = {
        "DATASETS.TRAIN": (register_split(source, protocol, protocol[1], "trainval", "train"),),
        "DATASETS.TEST": (register_split(source, protocol, protocol[1], "test", "test"),),
        "MODEL.WEIGHTS": tiny.checkpoint(tmp_path, tiny.config()),
        "MODEL.ROI_HEADS.NUM_CLASSES": 80,
        "SOLVER.MAX_ITER": 6,
        "SOLVER.CHECKPOINT_PERIOD": 2,
        "TEST.EVAL_PERIOD": 3,
        "OUTPUT_DIR": str(tmp_path / "out"),
    }
    return tiny.config(values=values)


class StopAt(HookBase):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_step(self):
        if self.trainer.iter == self.iteration:
            raise KeyboardInterrupt


def train(cfg, kind=IncrementalTrainer, resume=False, stop=None):
    torch.manual_seed(int(resume))
    trainer = kind(cfg)
    trainer.resume_or_load(resume)
    if stop is None:
        trainer.train()
    else:
        trainer.register_hooks([StopAt(stop)])
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    return trainer


@pytest.mark.parametrize("kind", [IncrementalTrainer, DefaultTrainer])
def test_the_teacher_is_untouched_by_training_evaluation_and_resume(cfg, kind):
    class Trainer(kind):
        build_evaluator = IncrementalTrainer.build_evaluator

    teacher = read_checkpoint(cfg.MODEL.WEIGHTS)["model"]
    assert tiny.same_state(train(cfg, Trainer, stop=3).model.teacher.state_dict(), teacher)
    resumed = train(cfg, Trainer, resume=True)
    assert resumed.start_iter == 2
    assert "bbox/AP50" in resumed.storage.latest()
    assert resumed.storage.history("loss_distill_roi").latest() > 0
    assert tiny.same_state(resumed.model.teacher.state_dict(), teacher)
    assert not resumed.model.teacher.training
    student = resumed.model.state_dict()
    assert not torch.equal(*(x["backbone.res4.0.conv1.weight"] for x in (student, teacher)))
    assert torch.equal(*(x["backbone.res2.0.conv1.weight"] for x in (student, teacher)))


def test_detectron2s_own_trainer_keeps_the_old_rows_and_saves_a_stock_model(cfg):
    trainer = DefaultTrainer(changed(cfg, {"DATASETS.TEST": ()}))
    trainer.resume_or_load(False)
    rows, old = (
        x.roi_heads.box_predictor.cls_score.weight for x in (trainer.model, trainer.model.teacher)
    )
    assert torch.equal(rows[[0, 1, 2, 5]], old)
    trainer.train()
    stock = GeneralizedRCNN(changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": 5}))
    stock.load_state_dict(
        torch.load(DetectionCheckpointer(stock, cfg.OUTPUT_DIR).get_checkpoint_file())["model"]
    )
    assert tiny.same_state(stock.state_dict(), trainer.model.state_dict())


@register_method("stateful")
class Stateful(Method):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("seen", torch.zeros(()))
        self.events = []

    def before_train(self, trainer):
        self.events.append(("start", trainer.start_iter))

    def after_train(self, trainer):
        self.events.append(("end", trainer.iter))

    def losses(self, step):
        self.seen += 1
        return step.detection_losses() | {"loss_gain": self.gain.square()}


@pytest.mark.parametrize("kind", ["c4", "fpn"])
def test_cached_regions_train_the_heads_alone_and_come_back_after_a_resume(cfg, tmp_path, kind):
    own = tiny.config(kind, {"MODEL.BACKBONE.FREEZE_AT": 5})
    values = {"MODEL": own.MODEL, "MODEL.WEIGHTS": tiny.checkpoint(tmp_path, own)}
    values |= {"ILOD.METHOD": "completion", "ILOD.COMPLETION.SURVEYED": 4, "TEST.EVAL_PERIOD": 0}
    cfg = changed(cfg, values | {"ILOD.COMPLETION.CACHED": 8})
    solved = train(changed(cfg, {"OUTPUT_DIR": str(tmp_path / "solved")}), stop=0).model
    whole = train(changed(cfg, {"OUTPUT_DIR": str(tmp_path / "whole")})).model
    before, after = solved.state_dict(), whole.state_dict()
    moved = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert moved == {"roi_heads"}
    train(cfg, stop=5)
    assert tiny.same_state(train(cfg, resume=True).model.state_dict(), after)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_resumed_run_ends_as_an_uninterrupted_one(cfg, tmp_path, optimizer):
    cfg = changed(cfg, {"ILOD.METHOD": "stateful", "ILOD.SOLVER.OPTIMIZER": optimizer})
    whole = train(changed(cfg, {"OUTPUT_DIR": str(tmp_path / "whole")})).model
    train(cfg, stop=5)
    resumed = train(cfg, resume=True).model
    assert tiny.same_state(resumed.state_dict(), whole.state_dict())
    assert resumed.method.seen == 6
    assert resumed.method.gain < 1
    assert resumed.method.events == [("start", 4), ("end", 5)]
    assert train(cfg, resume=True).start_iter == 6


STOCK_ONLY = """
import sys, torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

cfg = get_cfg()
cfg.merge_from_file(sys.argv[1] + "/config.yaml")
model = build_model(cfg).eval()
model.load_state_dict(torch.load(cfg.MODEL.WEIGHTS)["model"], strict=True)
with torch.no_grad():
    found = model([{"image": torch.load(sys.argv[1] + "/input.pth")}])[0]["instances"]
assert "ilod" not in sys.modules
torch.save([found.pred_boxes.tensor, found.scores, found.pred_classes], sys.argv[1] + "/output.pth")
"""


def test_stock_detectron2_loads_the_model_folder_and_detects_the_same(cfg, tmp_path):
    model = train(changed(cfg, {"ILOD.METHOD": "stateful"})).model.eval()
    out, image = tmp_path / "out", tiny.batch()[0]["image"]
    torch.save(image, out / "input.pth")
    subprocess.run([sys.executable, "-c", STOCK_ONLY, out], check=True, cwd=tmp_path)
    found = model([{"image": image}])[0]["instances"]
    assert len(found) > 5
    ours = found.pred_boxes.tensor, found.scores, found.pred_classes
    rows = [torch.column_stack(list(x)) for x in (ours, torch.load(out / "output.pth"))]
    gaps = torch.cdist(*rows, p=torch.inf)  # Rounding may swap two nearly equal scores.
    assert max(gaps.amin(0).max(), gaps.amin(1).max()) < 1e-3

    folder = ModelFolder(out)
    assert folder.class_names == list(CLASSES)
    history = [(step["method"], len(step["new_classes"])) for step in folder.steps]
    assert history == [("given", 3), ("stateful", 2)]
    assert any(out.glob("events.out.tfevents*"))
    assert "total_loss" in json.loads((out / "metrics.json").read_text().splitlines()[0])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"INPUT.FORMAT": "BGR"}, "INPUT.FORMAT was RGB"),
        ({"MODEL.RESNETS.STRIDE_IN_1X1": True}, "STRIDE_IN_1X1 was False"),
        ({}, "OUTPUT_DIR holds MODEL.WEIGHTS"),
    ],
)
def test_a_model_folder_is_used_only_as_it_was_trained(cfg, tmp_path, values, cause):
    train(changed(cfg, {"SOLVER.MAX_ITER": 1}))
    values = values | {"MODEL.WEIGHTS": str(tmp_path / "out/model_final.pth")}
    with pytest.raises(InputError, match=cause):
        IncrementalTrainer(
            changed(
                cfg, values | ({"OUTPUT_DIR": str(tmp_path / "next")} if len(values) > 1 else {})
            )
        )


def test_a_checkpoint_that_does_not_fit_stops_a_resume(cfg):
    train(cfg, stop=3)
    other = changed(cfg, {"MODEL.WEIGHTS": "", "MODEL.RESNETS.WIDTH_PER_GROUP": 16})
    with pytest.raises(InputError, match="wrong shape"):
        IncrementalTrainer(other).resume_or_load(True)


def test_divergence_is_caught_and_nothing_diverged_is_saved(cfg, tmp_path):
    values = {"SOLVER.BASE_LR": 1e12, "ILOD.SOLVER.CLIP_NORM": 0.0, "SOLVER.MAX_ITER": 50}
    with pytest.raises(FloatingPointError, match="diverged"):
        train(changed(cfg, values | {"SOLVER.CHECKPOINT_PERIOD": 1}))
    saved = list((tmp_path / "out").glob("*.pth"))
    assert 0 < len(saved) <= 2
    assert all(x.isfinite().all() for path in saved for x in torch.load(path)["model"].values())
    assert not ModelFolder(tmp_path / "out").finished


def test_a_users_mapper_and_optimizer_are_honoured(cfg):
    seen = []

    class Trainer(IncrementalTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            def mapper(record):
                item = DatasetMapper(cfg, True)(record)
                seen.append(item["file_name"])
                return item | {"image": item["image"].float() / 2}

            return build_detection_train_loader(cfg, mapper=mapper)

        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.Adam(model.roi_heads.box_predictor.parameters(), 1e-3)

    model = train(cfg, Trainer).model
    assert len(seen) >= 12
    assert tiny.same_state(model.backbone.state_dict(), model.teacher.backbone.state_dict())
    assert not torch.equal(
        *(x.roi_heads.box_predictor.cls_score.bias[0] for x in (model, model.teacher))
    )


def test_vis_period_sends_images_to_tensorboard(cfg):
    trainer = train(changed(cfg, {"VIS_PERIOD": 1}), stop=0)
    with trainer.storage:
        trainer.run_step()
    assert len(trainer.storage._vis_data) == 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            {"ILOD.SOLVER.DECAY_SHARE": 0.5, "SOLVER.WARMUP_ITERS": 300},
            {0: 0, 1: 0.5, 2: 1, 8: 1, 12: 0.5},
        ),
        (
            {"SOLVER.STEPS": (10, 16, 30), "SOLVER.WARMUP_ITERS": 4},
            {2: 0.5, 9: 1, 10: 0.1, 15: 0.1},
        ),
    ],
)
def test_schedules(values, expected):
    cfg = tiny.config(values=values | {"SOLVER.MAX_ITER": 16, "SOLVER.WARMUP_FACTOR": 0.0})
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, rates = solver.build_lr_scheduler(cfg, optimizer), []
    for _ in range(16):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert {i: rates[i] for i in expected} == pytest.approx(expected)


def test_a_finished_trainers_model_is_freed_at_once(cfg):
    gc.disable()
    try:
        model = weakref.ref(train(cfg).model)
        assert model() is None
    finally:
        gc.enable()


@register_method("remembering")
class Remembering(Method):
    """Uses every seam: more data, its own batches, a step after each update, and a memory."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.updates, self.files, self.test_set = torch.zeros(1), set(), cfg.DATASETS.TEST[0]

    def extra_records(self, records):
        return DatasetCatalog.get(self.test_set)

    def prepare_batch(self, inputs):
        self.files |= {Path(item["file_name"]).name.partition("_")[0] for item in inputs}
        return inputs[:1]

    def losses(self, iteration):
        assert len(iteration.student.batch.identities) == 1
        assert iteration.student.batch.identities >= 0
        return iteration.detection_losses()

    def after_iteration(self, trainer):
        self.updates += 1

    def memory(self):
        return {"updates": self.updates}

    def load_memory(self, memory):
        self.updates = memory["updates"]


def test_a_method_adds_data_acts_after_each_iteration_and_leaves_a_memory(cfg, tmp_path):
    cfg = changed(cfg, {"ILOD.METHOD": "remembering", "TEST.EVAL_PERIOD": 0})
    first = train(cfg).model.method
    assert (first.updates, first.files) == (6, {"trainval", "test"})
    weights = str(ModelFolder(Path(cfg.OUTPUT_DIR)).weights)
    assert seen_by(weights).among(DatasetCatalog.get(first.test_set)).all()
    later = changed(cfg, {"MODEL.WEIGHTS": weights, "OUTPUT_DIR": str(tmp_path / "later")})
    assert train(later).model.method.updates == 12


@ROI_BOX_HEAD_REGISTRY.register()
class Scaled(FastRCNNConvFCHead):
    @classmethod
    def add_config(cls, cfg):
        cfg.MODEL.SCALED = CfgNode({"FACTOR": 1.0})


def test_a_head_brings_keys_that_are_saved_with_its_model_alone(cfg, tmp_path):
    train(changed(cfg, {"SOLVER.MAX_ITER": 1}))
    get_cfg().merge_from_file(str(tmp_path / "out/config.yaml"))  # It takes no unknown key.

    own = FLAT | {"MODEL.ROI_BOX_HEAD.NAME": "Scaled", "MODEL.SCALED.FACTOR": 2.0}
    own |= {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": str(tmp_path / "own")}
    train(changed(cfg, own))
    assert Detector.open(tmp_path / "own").cfg.MODEL.SCALED.FACTOR == 2
    with pytest.raises(InputError, match=r"MODEL.SCALED.FACTOR was 2.0, and is now 3.0"):
        Detector.open(tmp_path / "own", settings=["MODEL.SCALED.FACTOR", 3.0]).model  # noqa: B018
