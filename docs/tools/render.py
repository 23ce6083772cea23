"""Run one tutorial as a notebook, and write it as Markdown beside its figures.

    python docs/tools/render.py tutorials/01_first_network.py build/tutorials

Cells tagged `check` assert what the prose says. They run, but are not shown.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import jupytext
import nbclient
import nbconvert
from traitlets.config import Config

import bayesnets as bn

# Standard error also holds progress bars and file names. Only the library's warnings are kept.
WARNING = re.compile(rf"(?:{'|'.join(n for n in dir(bn.errors) if n.endswith('Warning'))}): .*\n")


def render(script: Path, folder: Path) -> None:
    """Write `folder/name.md`, and the figures to `folder/name/`."""
    notebook, start = jupytext.read(script), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        kernel = Config(KernelManager={"transport": "ipc", "ip": f"{scratch}/kernel"})  # no port
        nbclient.execute(notebook, cwd=scratch, config=kernel)
    print(f"{script} ran in {time.monotonic() - start:.0f} s")
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                output.text = "".join(WARNING.findall(output.text))

    config = Config(TagRemovePreprocessor={"enabled": True, "remove_cell_tags": {"check"}})
    text, resources = nbconvert.MarkdownExporter(config=config).from_notebook_node(
        notebook, {"output_files_dir": script.stem}
    )
    (folder / script.stem).mkdir(parents=True, exist_ok=True)
    for name, content in resources["outputs"].items():
        (folder / name).write_bytes(content)
    (folder / f"{script.stem}.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    render(*map(Path, sys.argv[1:]))
