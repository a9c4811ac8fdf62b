"""Safe output: files that are written whole or not at all, and text with its control characters escaped."""

from zoo.output.files import spare_inputs, whole_file, write_file
from zoo.output.text import counted, printable, printable_lines

__all__ = ["counted", "printable", "printable_lines", "spare_inputs", "whole_file", "write_file"]
