"""Text for people: a user's own made safe to print, and counts with their units."""

import re

# Control characters, and those that break a line or change its direction.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with each control character written as its escape, such as `\\x1b`."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: object) -> str:
    """The same, but with the line breaks kept."""
    return "\n".join(map(printable, str(text).split("\n")))


def counted(count: int, unit: str) -> str:
    """As in "1 leaf" or "1,200 rows". `unit` is in the plural."""
    singular = "leaf" if unit == "leaves" else unit.removesuffix("s")
    return f"{count:,} {singular if count == 1 else unit}"
