import base64
import csv
import io
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from PIL import Image

from ilod import InputError
from ilod.report.charts import accuracy_charts, loss_charts
from ilod.report.page import write_report
from ilod.report.series import estimate, group_runs, read_runs

NAMES = ["=1+1", "<b>", "$a$", "a/b", "猫", '[x]*_|\\^~"é%&#{']
TWO_STEPS = [{"a": 80, "b": 60}, {"a": 70, "b": 65, "c": 30}]


def make_run(folder, steps=TWO_STEPS, method="mma", seed=0, datasets=("val",), **extra):
    """`steps` holds each step's AP50 by class."""
    rows = []
    for index, scores in enumerate(steps):
        known = [value for value in scores.values() if value is not None]
        row = {
            "step": index,
            "new_classes": list(scores)[len(steps[index - 1]) if index else 0 :],
            "folder": f"step{index}",
            "AP50": sum(known) / len(known) if known else None,
            "per_class": {name: {"AP50": value} for name, value in scores.items()},
        }
        rows += [row | {"dataset": dataset} for dataset in datasets]
    folder.mkdir(parents=True, exist_ok=True)
    results = {"format_version": 1, "method": method, "seed": seed, "steps": rows}
    (folder / "results.json").write_text(json.dumps(results | extra))
    return folder


def series_in(folder):
    return group_runs(read_runs([folder]))


def report(folder, name):
    write_report([folder], folder / name)
    return (folder / name).read_text(encoding="utf-8-sig")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(report(folder, "report.html"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [" ".join(data.split())] if data.strip() else []


@pytest.fixture
def awkward(tmp_path):
    return make_run(tmp_path, [dict.fromkeys(NAMES, 50), dict.fromkeys(NAMES, 40)], "<i>")


def test_page_comes_with_its_tables_and_a_table_comes_alone(tmp_path):
    run = make_run(tmp_path / "run")
    written = write_report([run, run / "results.json"], tmp_path / "all/15+5.v2.html")
    assert [x.name for x in written] == [f"15+5.v2.{x}" for x in ("html", "csv", "md", "tex")]
    assert set(written) == set((tmp_path / "all").iterdir())
    assert write_report([run], tmp_path / "one/x.md") == list((tmp_path / "one").iterdir())
    assert "| mma | 55.0 | 1 | 3 | 1 |" in written[2].read_text()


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


def test_names_stay_text_in_the_page(awkward):
    page = Page(awkward)
    assert [page.texts.count(name) for name in NAMES] == [2] * 6  # Heat map and change.
    assert page.texts.count("-10.0") == 6
    assert not page.tags & {"b", "i", "script"}
    assert page.addresses == ["data:,"]


def test_names_stay_text_in_csv(awkward):
    first, second = csv.DictReader(io.StringIO(report(awkward, "x.csv")))
    assert first["new_classes"] == "'" + ", ".join(NAMES)
    assert (first["AP50 猫"], second["AP50 =1+1"], second["AP50_old"]) == ("50.0", "40.0", "")


def test_names_stay_text_in_markdown_and_latex(awkward):
    markdown, latex = report(awkward, "x.md"), report(awkward, "x.tex")
    for name in "&lt;b&gt;", r"\$a\$", "猫", r'\[x\]\*\_\|\\^\~"é%&amp;#{':
        assert f"\n| {name} | 40.0 |\n" in markdown
    for name in r"\textless{}b\textgreater{}", r"\$a\$", r"\ilodchar{732B}{猫}":
        assert f"\n{name} & 40.0 \\\\\n" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(awkward):
    report(awkward, "x.tex")
    document = r"\documentclass{article}\begin{document}\input{x}\end{document}"
    subprocess.run(["pdflatex", "-halt-on-error", document], cwd=awkward, check=True, input=b"")


def test_run_without_old_labels(tmp_path):
    kept = {"retention": 75.0, "detections": 4}
    per_class = {"a": kept, "b": {"retention": None, "detections": 0}}
    run = make_run(
        tmp_path / "run",
        [{"a": None, "b": None}, {"a": None, "b": None, "c": 30}],
        retention=kept | {"pictures": 1, "per_class": per_class, "unseen": ["b"]},
        regressions=[
            {"file": "1.jpg", "before": "in.jpg", "after": "../out.jpg", "lost": ["a", "a", "b"]},
            {"file": "2.jpg", "before": "link.jpg", "after": "missing.jpg", "lost": ["a"]},
        ],
    )
    Image.new("RGB", (1800, 200)).save(run / "in.jpg")
    Image.new("RGB", (8, 8)).save(tmp_path / "out.jpg")
    (run / "link.jpg").symlink_to(tmp_path / "out.jpg")
    page = Page(run)
    text = " ".join(page.texts)
    assert "the old model's confident detections, in 1 image not trained on" in text
    assert "Retention is unknown for b:" in text
    assert "a 4 75.0 n/a n/a all 4 75.0" in text
    assert "1.jpg lost a (2), b" in text
    _, image = page.addresses
    assert Image.open(io.BytesIO(base64.b64decode(image.split(",")[1]))).size == (900, 100)


@pytest.mark.parametrize("scores", [{"a": 12.34}, {"a": None}])
def test_single_step(tmp_path, scores):
    page = Page(make_run(tmp_path, [scores], method=None, seed=None))
    assert ("12.3" if scores["a"] else "n/a") in page.texts
    assert "svg" not in page.tags


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "Invalid JSON"),
        (lambda text: "[]", "should be an object"),
        (lambda text: '{"format_version": 3}', "upgrade ilod"),
        (lambda text: text.replace("80", '"80"'), "steps.0.per_class.a.AP50"),
        (lambda text: text.replace("80", "NaN"), "finite"),
    ],
)
def test_damaged_results_are_named(tmp_path, damage, cause):
    file = make_run(tmp_path) / "results.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(InputError, match=f"{re.escape(str(file))}.*{cause}"):
        write_report([tmp_path], tmp_path / "x.html")
    assert list(tmp_path.iterdir()) == [file]


def test_refusals(tmp_path):
    with pytest.raises(InputError, match=r"holds no results\.json"):
        write_report([tmp_path], tmp_path / "x.html")
    with pytest.raises(InputError, match="no such file"):
        write_report([tmp_path / "run"], tmp_path / "x.html")
    file = (make_run(tmp_path) / "results.json").rename(tmp_path / "x.csv")
    with pytest.raises(InputError, match="ends in one of"):
        write_report([file], tmp_path / "x.pdf")
    with pytest.raises(InputError, match=r"x\.csv is a folder or an input"):
        write_report([file], tmp_path / "x.html")


def test_needs_no_torch(request):
    code = "import sys, ilod.report.page; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath)
