from example_runs import TWO_STEPS, Page, make_run, series_in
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
