"""Safe output: files that are written whole or not at all, and text that cannot drive a terminal."""

from zoo.output.files import spare_inputs, whole_file, write_text
from zoo.output.text import printable

__all__ = ["printable", "spare_inputs", "whole_file", "write_text"]
