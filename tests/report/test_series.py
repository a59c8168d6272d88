from example_runs import TWO_STEPS, Page, added, make_run, series_in, step_scores
from ilod.experiment.results import Results
from ilod.report.charts import accuracy_charts
from ilod.report.series import estimate


def test_seeds_are_averaged(tmp_path):
    make_run(tmp_path / "x")
    make_run(tmp_path / "y", [TWO_STEPS[0], {"a": 74, "b": 67, "c": 36}], seed=1)
    (one,) = series_in(tmp_path)
    assert str(estimate(seed.AP50 for seed in one.seeds(1))) == "57.0 ± 2.8"  # Of 55 and 59.
    assert one.changes() == [("a", -8), ("b", 6)]
    (chart,) = accuracy_charts([one])
    assert chart.lines["mma"].tolist() == [[2, 70, 0], [3, 57, 8**0.5]]
    assert "number of classes" in Page(tmp_path).texts


def test_variants_of_a_method_are_not_averaged(tmp_path):
    for variant in "full", "ablated":
        for seed in 0, 1:
            make_run(tmp_path / variant / f"seed{seed}", seed=seed)
    make_run(tmp_path / "other", method="joint")
    sizes = {one.name: len(one.runs) for one in series_in(tmp_path)}
    assert sizes == {"mma (ablated/seed*)": 2, "mma (full/seed*)": 2, "joint": 1}


def test_each_test_set_is_a_series(tmp_path):
    make_run(tmp_path, datasets=("day", "night"))
    sizes = {one.name: len(one.steps) for one in series_in(tmp_path)}
    assert sizes == {"mma (day)": 2, "mma (night)": 2}


def test_a_models_steps_are_one_line_and_its_branches_are_two(tmp_path):
    first = step_scores(0, {"a": 90}, images_hash="other")
    second = added({"a": None}, {"a": None, "b": 70})
    second.lineage, second.history = ["1", "2"], [first]
    Results(method=None, seed=0, steps=[first], lineage=["1"]).save(tmp_path / "1/results.json")
    second.save(tmp_path / "2/results.json")
    (one,) = series_in(tmp_path)
    assert [(x.step, x.class_ap("a")) for x in one.steps] == [(0, 90), (1, None)]
    assert "step 0 may have been scored on other images" in " ".join(Page(tmp_path).texts)
    second.method, second.lineage = "n", ["1", "3"]
    second.save(tmp_path / "3/results.json")
    assert [one.name for one in series_in(tmp_path)] == ["m", "n"]


def test_the_test_sets_of_an_add_are_not_mixed(tmp_path):
    steps = [step_scores(i, {"a": 50}, dataset=name) for name in ("day", "night") for i in (0, 1)]
    Results(method="m", seed=0, steps=steps).save(tmp_path / "results.json")
    lines = [[(x.dataset, x.step) for x in one.steps] for one in series_in(tmp_path)]
    assert lines == [[("day", 0), ("day", 1)], [("night", 0), ("night", 1)]]
