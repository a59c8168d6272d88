import csv
import io
import shutil
import subprocess

import pytest

from example_runs import NAMES, report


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
