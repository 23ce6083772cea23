"""Run the Python blocks of each page in order, as one script in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def script_of(page):
    """Return a page's code, with each line at its own number so that tracebacks point at it."""
    text = page.read_text(encoding="utf-8")
    pieces = re.split(r"(?<=```python\n)(.*?)(?=```)", text, flags=re.DOTALL)
    return "".join(piece if n % 2 else "\n" * piece.count("\n") for n, piece in enumerate(pieces))


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if script_of(page).strip()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Each page stands alone, so it gets a new interpreter."""
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "example.py"
    script.write_text(script_of(page), encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
