"""Imports point down and never in a circle, also those inside a function or for type checking only."""

from graphlib import TopologicalSorter

import grimp
import pytest

TOP_DOWN = [
    ["__main__"],
    ["cli"],
    ["evaluation", "inspection"],
    ["estimators"],
    ["checkpoints", "decisions", "fitting"],
    ["models"],
    ["datamodules"],
    ["callbacks"],
    ["output", "configs"],
]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("zoo", cache_dir=None)


def imports_of(graph, part):
    inside = {f"zoo.{part}", *graph.find_descendants(f"zoo.{part}")}
    return [(a, b) for a in sorted(inside) for b in graph.find_modules_directly_imported_by(a) - inside]


def test_every_part_has_a_layer(graph):
    assert graph.find_children("zoo") == {f"zoo.{part}" for layer in TOP_DOWN for part in layer}


def test_no_part_imports_from_above_or_beside_it(graph):
    depth = {part: at for at, layer in enumerate(TOP_DOWN) for part in layer}
    upward = [
        (importer, imported)
        for part in depth
        for importer, imported in imports_of(graph, part)
        if imported.startswith("zoo.") and depth[imported.split(".")[1]] <= depth[part]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle(graph):
    order = TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in graph.modules})
    assert {*order.static_order()} == graph.modules  # a CycleError names the circle
