"""The public names are a promise, so a change to one must be deliberate.

To accept an addition, run `python -m tests.test_public_names > tests/public_names.txt`.
"""

import inspect
import re
from pathlib import Path

import pytest

import bayesnets as bn

ROOT = Path(__file__).parents[1]
MADE_ELSEWHERE = (bn.Posterior, bn.Predictive)  # their constructors are not public


def names_in(module, prefix="bn"):
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            yield from names_in(found, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", found


def members_of(cls):
    """The public members that the library defines, and does not take from torch or scikit-learn."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("bayesnets")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return {name: getattr(cls, name) for name in sorted(names) if not name.endswith("_request")}


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def examples_of(found):
    return "".join(re.findall(r"(?m)^ *(?:>>>|\.\.\.|bayesnets\.errors).*\n", found.__doc__))


def surface():
    for name, found in NAMES.items():
        is_class = inspect.isclass(found)
        is_opaque = is_class and (found in MADE_ELSEWHERE or issubclass(found, Exception))
        yield name if is_opaque else name + arguments(found)
        for member, value in members_of(found).items() if is_class else ():
            if inspect.isroutine(value):
                yield f"{name}.{member}{arguments(value)}"
            elif isinstance(value, property):
                yield f"{name}.{member}"


NAMES = dict(names_in(bn))


def test_the_public_names_are_those_promised():
    assert list(surface()) == (ROOT / "tests/public_names.txt").read_text().splitlines()


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_an_example_that_uses_it(name):
    assert name.rpartition(".")[2] in examples_of(NAMES[name])


def test_every_public_member_is_used_in_an_example():
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    examples = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    examples += "".join(map(examples_of, NAMES.values()))
    members = {m for cls in filter(inspect.isclass, NAMES.values()) for m in members_of(cls)}
    called_by_torch = {"forward", "reset_parameters"}
    offered = members & {line.partition("(")[0].rpartition(".")[2] for line in surface()}
    assert not offered - called_by_torch - set(re.findall(r"\.(\w+)", examples))


if __name__ == "__main__":
    print(*surface(), sep="\n")
