#!/usr/bin/env python
"""Measure `ilod add` at its defaults on the jobs that engineers bring to it.

It needs VOC2007 and bccd under DETECTRON2_DATASETS. Run it again after an interruption: finished
models and scores are reused. AP is at IoU 0.5 by VOC's 11-point rule.
"""

import argparse
import hashlib
import pickle
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod
from benchmarks.accuracy import configure
from benchmarks.subsets import Subset
from ilod.cli.guard import plain_errors
from ilod.commands.scoring import ScoredSet, score
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED
from ilod.data.catalog import VOC_CLASSES, Source
from ilod.evaluation.detections import GroundTruth, best_overlap, overlaps
from ilod.evaluation.retention import CONFIDENT
from ilod.experiment.plan import plan
from ilod.utils.console import setup_logging

OLD, NEW = VOC_CLASSES[:15], VOC_CLASSES[15:]
LOOK_ALIKES = "cow", "dog", "horse"
PROTOCOLS = {"small": "small/voc_15+5.yaml", "frozen": "frozen/15+5.yaml"}
RULE = "ILOD.PROTOCOL.AP_RULE", "voc"

Row = tuple[str, str]  # What was done, and what was measured.


class Scored:
    """A model's detections in some labelled images."""

    def __init__(self, scored: ScoredSet) -> None:
        self.scores, self.names = scored.scores, list(scored.scores.per_class)
        self.objects = GroundTruth.of(scored.records)
        self.confident = scored.detections[scored.detections.scores >= CONFIDENT]

    def ap(self, *names: str) -> float:
        """Return the mean AP of some classes."""
        return fmean(self.scores.per_class[name].AP50 or 0 for name in names)

    def taken_for(self, name: str, objects: GroundTruth) -> int:
        """Count the objects that have a confident detection of a class."""
        own = self.confident[self.confident.classes == self.names.index(name)]
        return int((best_overlap(objects, own)[0] > 0.5).sum())

    def best_called(self, name: str, objects: GroundTruth) -> int:
        """Count the objects whose best confident detection is of a class."""
        count = 0
        for _, columns, overlap in overlaps(objects, self.confident):
            found = self.confident[columns]
            scores = (overlap > 0.5) * found.scores
            is_own = found.classes[scores.argmax(1)] == self.names.index(name)
            count += int((is_own & scores.any(1)).sum())
        return count

    def of(self, *names: str) -> GroundTruth:
        """Return the ordinary objects of some classes."""
        chosen = sum(self.objects.classes == self.names.index(name) for name in names)
        return self.objects[self.objects.ordinary & (chosen > 0)]


class Cases:
    """The six cases, each a method that yields its rows of the table."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.out = args, args.out / ("tune" if args.tune else "test")
        self.splits = ("train", "val") if args.tune else ("trainval", "test")
        self.train, self.test = (Subset.read(Source.find("voc_2007").path, x) for x in self.splits)

    @cached_property
    def blood(self) -> list[Subset]:
        """BCCD's two splits."""
        return [Subset.read(Source.find("bccd").path, split) for split in self.splits]

    @cached_property
    def voc_base(self) -> Path:
        """The model of VOC's first 15 classes, which benchmarks/frozen.py also starts from."""
        file, split = str(SHIPPED / PROTOCOLS[self.args.preset]), self.splits[0]
        bases = self.args.bases or self.args.out
        base = plan(configure(file, "finetune", 0, bases, ["ILOD.PROTOCOL.TRAIN_SPLIT", split]))[0]
        base.train(resume=True)
        return base.folder.path

    def base(self, name: str, data: Subset) -> Path:
        """Return the folder of a model that `ilod train` has made of some data."""
        out = self.out / self.args.preset / name
        if not (out / "results.json").exists():
            path = data.write(self.out / "data" / name)
            ilod.train(path, out, preset=self.args.preset, val=self._token_val(), resume=True)
        return out

    def add(self, name: str, model: Path, data: Subset, **options: Any) -> Path:
        """Return the folder of a model that `ilod add` has made, and note the time beside it."""
        out = self.out / self.args.preset / f"{self.args.name}_{self.args.seed}" / name
        if not (timing := out.with_suffix(".seconds")).exists():
            options |= {"seed": self.args.seed, "settings": self.args.set, "val": self._token_val()}
            path, start = data.write(self.out / "data" / name), time.process_time()
            ilod.add(model, path, out, resume=True, **options)
            timing.write_text(f"{time.process_time() - start:.0f}")
        return out

    def _token_val(self) -> Path:
        """A few images to validate on, so that no training image is held out."""
        return self.test.showing("aeroplane")[-4:].write(self.out / "data" / "val")

    def score(self, model: Path, data: Subset, **options: Any) -> Scored:
        """Detect in some images, unless that has been done."""
        detector = ilod.Detector.open(model, **options)
        detector = ilod.Detector(changed(detector.cfg, dict([RULE])), detector.class_names)
        records = data.numbered(detector.class_names)
        key = Path(detector.cfg.MODEL.WEIGHTS).read_bytes() + repr(records).encode()
        file = self.out / "scores" / f"{hashlib.sha256(key).hexdigest()[:16]}.pkl"
        if not file.exists():
            scored = score(detector, records, 1, "Scoring", step=0, new_classes=[], dataset="")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(scored))
        return Scored(pickle.loads(file.read_bytes()))

    def look_alikes(self) -> Iterator[Row]:
        """Case 1: sheep, from images with no old object, for a model of cows, dogs and horses."""
        test = self.test.showing("sheep") + self.test.some_of_each(LOOK_ALIKES, 100)
        weights = self.out / self.args.preset / "stock" / "model.pth"
        weights.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.voc_base / "model_final.pth", weights)
        stock = {"config": self.voc_base / "config.yaml", "class_names": OLD}
        old_images = self.train.some_of_each(LOOK_ALIKES, 15)
        replay = [old_images.without("sheep").labelling().write(self.out / "data" / "old")]
        before = self.score(self.voc_base, test)
        for name, model, options in [
            ("checkpoint", weights, stock),
            ("folder", self.voc_base, {}),
            ("replay", weights, stock | {"replay": replay}),
        ]:
            if self.wants(name):
                yield name, self._add_sheep(f"1_{name}", model, test, before, **options)

    def _add_sheep(
        self, name: str, model: Path, test: Subset, before: Scored, **options: Any
    ) -> str:
        data = self.train.showing("sheep").without(*OLD).labelling("sheep")
        after = self.score(self.add(name, model, data, **options), test)
        old, sheep = after.of(*LOOK_ALIKES), after.of("sheep")
        return (
            f"old AP {before.ap(*LOOK_ALIKES):.1f} -> {after.ap(*LOOK_ALIKES):.1f}, "
            f"{after.taken_for('sheep', old)} of {len(old)} old objects called sheep "
            f"({after.best_called('sheep', old)} as their best detection); "
            f"sheep AP {after.ap('sheep'):.1f}, "
            f"{after.taken_for('sheep', sheep)} of {len(sheep)} found"
        )

    def corrections(self) -> Iterator[Row]:
        """Case 2: a model that was taught cats as dogs is given the right labels of both.

        In the last row, images of sheep with no label are said to be free of cows.
        """
        animals = "cat", *LOOK_ALIKES
        wrong = self.train.some_of_each(animals, 140).labelling(*animals).renaming({"cat": "dog"})
        pets = self.train.some_of_each(["cat", "dog"], 100)
        test = self.test.some_of_each(["cat", "dog"], 200)
        for name, labels in ("corrected", ["cat", "dog"]), ("cats_only", ["cat"]), ("right", []):
            if self.wants(name):
                model = self.voc_base
                if labels:
                    data = pets.showing(*labels).labelling(*labels)
                    model = self.add(f"2_{name}", self.base("cats_as_dogs", wrong), data)
                after = self.score(model, test)
                cats = after.of("cat")
                yield (
                    name,
                    f"of {len(cats)} cats, {after.taken_for('dog', cats)} called dog "
                    f"({after.best_called('dog', cats)} as their best detection) and "
                    f"{after.taken_for('cat', cats)} cat; "
                    f"cat AP {after.ap('cat'):.1f}, dog AP {after.ap('dog'):.1f}",
                )

        if self.wants("false_alarms"):
            data = self.train.showing("sheep").without(*OLD).labelling()
            fixed = self.add("2_false_alarms", self.voc_base, data, complete=["cow"])
            test = self.test.some_of_each(["cow", "sheep"], 100)
            before, after = (self.score(model, test) for model in (self.voc_base, fixed))
            sheep = GroundTruth.of(test.numbered(["sheep"]))
            yield (
                "false_alarms",
                (
                    f"sheep called cow {before.taken_for('cow', sheep)} -> "
                    f"{after.taken_for('cow', sheep)}; "
                    f"cow AP {before.ap('cow'):.1f} -> {after.ap('cow'):.1f}"
                ),
            )

    def sub_kind(self) -> Iterator[Row]:
        """Case 3: white cells are split off a class of all blood cells, by their labels alone."""
        train, test = self.blood
        if self.wants("split"):
            base = self.base("all_cells", train.renaming({"WBC": "RBC"}))
            data = train.showing("WBC").labelling("WBC")
            after = self.score(self.add("3_split", base, data), test)
            yield "split", f"white AP {after.ap('WBC'):.1f}, red AP {after.ap('RBC'):.1f}"
        if self.wants("joint"):
            joint = self.score(self.base("three_cells", train), test)
            yield "joint", f"white AP {joint.ap('WBC'):.1f}, red AP {joint.ap('RBC'):.1f}"

    def few_images(self) -> Iterator[Row]:
        """Case 4: ten labelled images, alone and among 202 with no label.

        The other images hold no sheep, but they do hold white cells.
        """
        blood, blood_test = self.blood
        sheep_test = self.test.showing("sheep") + self.test[:300]
        for name, train, others, test in [
            ("sheep", self.train, self.train.without("sheep"), sheep_test),
            ("WBC", blood, blood[10:], blood_test),
        ]:
            ten = train.showing(name)[:10].labelling(name)
            among = ten + others[:202].labelling()
            rows = {"alone": (ten, []), "among": (among, []), "partial": (among, [name])}
            for kind, (data, partial) in rows.items():
                if self.wants(row := f"{name}_{kind}") and row != "sheep_partial":
                    old = blood.labelling("Platelets", "RBC")
                    base = self.base("two_cells", old) if name == "WBC" else self.voc_base
                    after = self.score(self.add(f"4_{row}", base, data, partial=partial), test)
                    yield row, f"AP {after.ap(name):.1f}"

    def five_classes(self) -> Iterator[Row]:
        """Case 5: VOC 15+5, scored on the split's first 1,200 images."""
        yield self._add_five("5", self.voc_base, self.test[:1200])

    def resnet_50(self) -> Iterator[Row]:
        """Case 6: the same for a stock ResNet-50, scored on a small split in the same layout.

        Its second row is case 1. Both score few images, as a CPU takes seconds for each.
        """
        if (model := self.args.checkpoint) is None:
            yield "15+5", "needs --checkpoint and --config"
            return
        stock = {"config": self.args.config, "class_names": OLD}
        if self.wants("15+5"):
            test = self.test[:250]
            if self.args.small_test:
                test = Subset.read(self.args.small_test, self.splits[1])
            yield self._add_five("6", model, test, **stock)
        if self.wants("look_alikes"):
            test = self.test.showing("sheep")[:15] + self.test.some_of_each(LOOK_ALIKES, 20)
            before = self.score(model, test, **stock)
            yield "look_alikes", self._add_sheep("6_look_alikes", model, test, before, **stock)

    def _add_five(self, name: str, model: Path, test: Subset, **stock: Any) -> Row:
        added = self.add(name, model, self.train.showing(*NEW).labelling(*NEW), **stock)
        before, after = self.score(model, test, **stock), self.score(added, test)
        seconds = int(added.with_suffix(".seconds").read_text())
        return "15+5", (
            f"old AP {before.ap(*OLD):.1f} -> {after.ap(*OLD):.1f}, new AP {after.ap(*NEW):.1f}, "
            f"in {seconds / 60:.1f} core-minutes"
        )

    def wants(self, row: str) -> bool:
        """Return whether a row is to be measured."""
        return not self.args.rows or row in self.args.rows


CASES = [
    *(Cases.look_alikes, Cases.corrections, Cases.sub_kind),
    *(Cases.few_images, Cases.five_classes, Cases.resnet_50),
]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--cases", nargs="+", type=int, default=range(1, 7), choices=range(1, 7), metavar="N")
    option("--rows", nargs="+", metavar="ROW", help="only these rows of cases 1 to 4, and 6")
    option("--preset", choices=list(PROTOCOLS), default="small", help="the detector of cases 1-5")
    option("--tune", action="store_true", help="train on `train` and score on `val`")
    option("--seed", type=int, default=0, help="of `add`; the bases stay the same")
    option("--checkpoint", type=Path, help="case 6's stock model of VOC's first 15 classes")
    option("--config", type=Path, help="that model's config")
    option("--small-test", type=Path, metavar="DIR", help="default: 250 images of VOC2007")
    option("--out", type=Path, default=Path("output/own_detector"), metavar="DIR")
    option("--bases", type=Path, metavar="DIR", help="an --out of benchmarks/frozen.py, to reuse")
    option("--name", default="default", help="of the folder for these settings' models")
    option("--set", nargs="+", default=[], metavar="KEY VALUE", help="config keys for `add`")
    args = parser.parse_args(argv)
    setup_logging()
    print("| Case | Row | Result |\n|---|---|---|")
    with plain_errors():
        cases = Cases(args)
        for number in args.cases:
            for row, result in CASES[number - 1](cases):
                print(f"| {number} | `{row}` | {result} |", flush=True)


if __name__ == "__main__":
    main()
