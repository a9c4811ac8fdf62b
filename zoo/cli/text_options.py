"""Quoting labels and column names in YAML, which would read no as False, 010 as 8, or 2024-01-31 as a date."""

import json
import re
from collections.abc import Iterator, Sequence

import yaml

ONE_NAME = ("data.target", "data.weight", "data.sheet", "data.group")
MANY_NAMES = ("data.ignore", "data.categorical", "data.numeric", "data.text")
_BY_LABEL = ("costs", "data.class_weight")
# Values that YAML reads without changing their spelling. They get no quotes and keep their type, as in stored configs.
_SAFE_NAME = r"-?(0|[1-9]\d*)|null|~|"
_SAFE_LABEL = r"-?(0|[1-9]\d*)(\.0|\.\d*[1-9])?|true|false|<<"


def keeping_text(text: str, option: str = "") -> str:
    """The YAML of a config, or of one `option`, with quotes round its labels and names.

    Example:
        >>> keeping_text("{no: 10, 7: 1}", "costs")
        '{"no": 10, 7: 1}'
    """
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return text  # the parser will say what is wrong
    unquoted = {
        (node.start_mark.index, node.end_mark.index, node.value)
        for node, safe in _words(root, option)
        if isinstance(node, yaml.ScalarNode) and not node.style and not re.fullmatch(safe, node.value)
    }
    for start, end, word in sorted(unquoted, reverse=True):
        if text[start] not in "&!":  # an anchor or a tag must stay
            text = text[:start] + json.dumps(word, ensure_ascii=False) + text[end:]
    return text


def arguments_keeping_text(argv: Sequence[str]) -> list[str]:
    """The same for the mappings on a command line."""
    words = [*argv]
    for at, word in enumerate(argv):
        option, equals, value = word.partition("=")
        name = option.removeprefix("--").replace(".init_args", "")
        if option.startswith("--") and name in ("data", *_BY_LABEL):
            if equals:
                words[at] = f"{option}={keeping_text(value, name)}"
            elif at + 1 < len(words):
                words[at + 1] = keeping_text(argv[at + 1], name)
    return words


def _words(node: yaml.Node | None, option: str) -> Iterator[tuple[yaml.Node, str]]:
    """The nodes that hold a label or a column's name, each with the pattern of those that need no quotes."""
    name = option.replace(".init_args", "")
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if name in _BY_LABEL:
                yield key, _SAFE_LABEL
            elif option in ("", "data", "data.init_args"):
                yield from _words(value, f"{option}.{key.value}".removeprefix(".") or "unnamed")
    elif node and name in (*ONE_NAME, *MANY_NAMES):
        for each in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            yield each, _SAFE_NAME
    elif node and name == "positive":
        yield node, f"{_SAFE_LABEL}|{_SAFE_NAME}"
