import json

import matplotlib

from example_runs import Page, make_run, report, series_in
from ilod.report.charts import accuracy_charts, loss_charts


def test_losses_after_a_resume(tmp_path):
    (make_run(tmp_path) / "step1").mkdir()
    logged = [(9, 10), (19, 7), (19, 1), (29, float("nan")), (39, 0.1)]
    lines = [json.dumps({"iteration": i, "total_loss": x, "loss_off": 0}) for i, x in logged]
    lines.insert(2, '{"iteration": 29, "tot')
    (tmp_path / "step1/metrics.json").write_text("\n".join(lines))
    (chart,) = loss_charts(series_in(tmp_path)[0])
    assert (chart.title, *chart.lines) == ("Step 1", "total_loss")
    assert chart.lines["total_loss"][:, :2].tolist() == [[10, 10], [20, 1], [40, 0.1]]
    assert "total_loss" in Page(tmp_path).texts


def test_the_accuracy_charts_share_a_scale_that_fits_the_scores(tmp_path):
    file = make_run(tmp_path) / "results.json"
    results = json.loads(file.read_text())
    results["steps"][1]["AP50_new"] = 30
    file.write_text(json.dumps(results))
    ranges = {chart.title: chart.ap_range for chart in accuracy_charts(series_in(tmp_path))}
    assert ranges == {"All classes": (27, 73), "New classes": (27, 73)}


def test_a_page_is_the_same_each_time_whatever_the_matplotlib_settings(tmp_path):
    first = report(make_run(tmp_path), "report.html")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert "<svg" in first and report(tmp_path, "report.html") == first
