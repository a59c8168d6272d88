import base64
import io
import re
import subprocess
import sys

import pytest
from PIL import Image

from example_runs import NAMES, Page, make_run
from ilod import InputError
from ilod.report.page import write_report


def test_page_comes_with_its_tables_and_a_table_comes_alone(tmp_path):
    run = make_run(tmp_path / "run")
    written = write_report([run, run / "results.json"], tmp_path / "all/15+5.v2.html")
    assert [x.name for x in written] == [f"15+5.v2.{x}" for x in ("html", "csv", "md", "tex")]
    assert set(written) == set((tmp_path / "all").iterdir())
    assert write_report([run], tmp_path / "one/x.md") == list((tmp_path / "one").iterdir())
    assert "| mma | 55.0 | 1 | 3 | 1 |" in written[2].read_text()


def test_names_stay_text_in_the_page(awkward):
    page = Page(awkward)
    assert [page.texts.count(name) for name in NAMES] == [2] * 6  # Heat map and change.
    assert page.texts.count("-10.0") == 6
    assert not page.tags & {"b", "i", "script"}
    assert page.addresses == ["data:,"]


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
    assert "the previous model's confident detections, in 1 image not trained on" in text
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
