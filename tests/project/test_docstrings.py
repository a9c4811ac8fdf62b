"""What `help()` shows of the public classes: every parameter, and an example that runs."""

import doctest
import inspect
import pkgutil
from importlib import import_module

import pytest

import zoo
from zoo.estimators.base import documented_parameters

MODULES = [
    import_module(each.name)
    for each in pkgutil.walk_packages(zoo.__path__, "zoo.")
    if each.name != "zoo.__main__"
]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PARTS = [
    "checkpoints",
    "callbacks",
    "datamodules",
    "estimators",
    "estimators.module",
    "evaluation",
    "inspection",
]
PACKAGES = ["zoo", *(f"zoo.{part}" for part in PARTS)]


def public_classes():
    for package in map(import_module, PACKAGES):
        names = getattr(package, "__all__", None)
        own = [
            name
            for name, each in vars(package).items()
            if getattr(each, "__module__", "") == package.__name__
        ]
        found = (getattr(package, name) for name in names or own if not name.startswith("_"))
        yield from filter(inspect.isclass, found)


@pytest.mark.parametrize("cls", public_classes(), ids=lambda cls: cls.__name__)
def test_a_public_class_documents_each_parameter_and_has_an_example(cls):
    documented = documented_parameters(cls)
    ours = getattr(cls.__init__, "__module__", "").startswith("zoo.")
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    named = [
        each.name for each in parameters if ours and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    named += getattr(cls, "_fields", [])  # of a named tuple
    assert [name for name in named if not documented.get(name)] == []
    assert ">>>" in (cls.__doc__ or "")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_gives_what_it_shows(example):
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
