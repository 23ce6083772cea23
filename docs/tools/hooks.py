"""Pages that are made from the rest of the project, so that nothing is written twice."""

import inspect
import re
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

import bayesnets as bn

ROOT = Path(__file__).parents[2]
RENDERED = ROOT / "build" / "tutorials"
PACKAGES = [name for name in bn.__all__ if inspect.ismodule(getattr(bn, name))]
MADE_ELSEWHERE = {"Posterior", "Predictive"}  # their constructors are not public


def on_files(files, config):
    """Add the home page, the tutorials, the gallery and the reference."""
    pages = {"index.md": home(), "tutorials/index.md": course(), "gallery.md": gallery()}
    pages["reference/bayesnets.md"] = reference(bn)
    pages |= {f"reference/{p}.md": reference(import_module(f"bayesnets.{p}")) for p in PACKAGES}
    for uri, text in pages.items():
        files.append(File.generated(config, uri, content=text))
    for path in [*RENDERED.rglob("*.*"), *ROOT.glob("tutorials/*.py")]:
        folder = RENDERED if path.is_relative_to(RENDERED) else path.parent
        uri = f"tutorials/{path.relative_to(folder).as_posix()}"
        files.append(File.generated(config, uri, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    """Offer each tutorial's script."""
    if re.match(r"tutorials/\d", page.file.src_uri):
        markdown += f"\n\n[Download this tutorial]({page.file.name}.py)\n"
    return markdown


def home():
    """Return the README, with its links into the site."""
    text = read("README.md").replace("](docs/", "](").replace("](models)", "](gallery.md)")
    return text.replace("](tutorials)", "](tutorials/index.md)")


def course():
    """Return the tutorials' index, linked to their rendered pages."""
    return read("tutorials/README.md").replace(".py)", ".md)")


def gallery():
    """Return the gallery's index, followed by each model's source."""
    text = read("models/README.md").replace("../docs/", "")
    text = re.sub(r"\.\./bayesnets/(\w+)", r"reference/\1.md", text)
    for name in re.findall(r"\]\((\w+)\.py\)", text):
        text = text.replace(f"]({name}.py)", f"](#{name}py)")
        text += f"\n## {name}.py\n\n```python\n{read(f'models/{name}.py')}```\n"
    return text


def reference(module):
    """Return a page with every public name of a module."""
    lines = [f"# {module.__name__}", module.__doc__.splitlines()[0]]
    lines.append(f"The examples take `from {module.__name__} import *`, `torch` and `np` as given.")
    for name in sorted(module.__all__, key=str.casefold):
        found = getattr(module, name)
        # What the top level offers too is described there.
        if inspect.ismodule(found) or (module is not bn and name in bn.__all__):
            continue
        lines.append(f"::: {found.__module__}.{name}")
        if name in MADE_ELSEWHERE:
            lines[-1] += "\n    options:\n      merge_init_into_class: false"
    return "\n\n".join(lines)


def read(path):
    """Return the text of one of the project's files."""
    return (ROOT / path).read_text(encoding="utf-8")
