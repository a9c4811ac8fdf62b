"""Follows printed rules as a person would: from the text alone, in exact decimal arithmetic."""

import ast
import math
import re
from fractions import Fraction

import pandas as pd

_TOKEN = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\d{4}-\d\d-\d\d(?:T[\d:.]*\d)?|-?\d[\d.]*(?:e[-+]\d+)?|\w+|<=|\#.*|\S"""
)


def follow(text, rows):
    """Each row's prediction, as written."""
    tree, _, notes = text.partition("\n\n")
    tokens = _tokens(notes.partition("counts as:")[2])
    stand_ins = {_name(name): _number(value) for name, value in zip(tokens[::4], tokens[2::4], strict=True)}
    statements = []
    for line in tree.splitlines():
        if statements and statements[-1][1][0] != "predict" and statements[-1][1][-1] != ":":
            statements[-1][1].extend(_tokens(line))
        else:
            statements.append((len(line) - len(line.lstrip()), _tokens(line)))
    return [_predict(statements, row, stand_ins) for row in rows.to_dict("records")]


def _predict(statements, row, stand_ins):
    indent = 0
    for depth, (keyword, *rest) in statements:
        if depth == indent and keyword == "predict":
            return _name(rest[0])
        if depth == indent and (keyword == "else" or _Question(rest[:-1], row, stand_ins).holds()):
            indent += 4
    raise AssertionError("no leaf was reached")


def _tokens(line):
    return [token for token in _TOKEN.findall(line) if not token.startswith("#")]


def _name(token):
    return ast.literal_eval(token) if token[0] in "'\"" else token


def _number(value):
    if isinstance(value, pd.Timestamp) or re.match(r"\d{4}-", str(value)):
        return Fraction(pd.Timestamp(value).value, 86_400 * 10**9)
    return Fraction(str(value))


class _Question:
    def __init__(self, tokens, row, stand_ins):
        self.tokens, self.row, self.stand_ins = [*tokens, "end", "end"], row, stand_ins

    def holds(self):
        first = self.tokens[0]
        if self.tokens[1] in ("is", "in", "="):
            answer = self.test()
        else:
            total = self.term(-1 if self.skip("-") else 1)
            while not self.skip("<="):
                total += self.term({"+": 1, "-": -1}[self.next()])
            answer = total <= _number(self.next())
        if self.tokens[0] != "end" and pd.isna(self.row[_name(first)]):
            return {"or": True, "and": False}[self.tokens[0]]
        return answer

    def next(self):
        return self.tokens.pop(0)

    def skip(self, token):
        return self.tokens[0] == token and self.next()

    def test(self):
        cell, verb = self.row[_name(self.next())], self.next()
        if verb == "is":
            return self.next() and pd.isna(cell)
        listed = [self.next()]
        while verb == "in" and listed[-1] != "}":
            listed.append(self.next())
        spelled = str(cell).lower() if isinstance(cell, bool) else cell
        return spelled in map(_name, listed[1::2] if verb == "in" else listed)

    def term(self, weight):
        if self.tokens[1] == "*":
            weight *= _number(self.next())
            self.next()
        if self.skip("["):
            return weight * (self.test(), self.skip("]"))[0]
        if not self.skip("slog"):
            return weight * self.value()
        self.skip("(")
        if self.skip("("):
            u = self.value() + {"+": 1, "-": -1}[self.next()] * _number(self.next())
            self.skip(")")
        else:
            u = self.value()
        u /= self.skip("/") and _number(self.next())
        self.skip(")")
        return weight * math.copysign(math.log1p(abs(u)), u)

    def value(self):
        if self.skip("days"):
            return (self.next(), self.value(), self.next())[1]
        name = _name(self.next())
        return self.stand_ins[name] if pd.isna(self.row[name]) else _number(self.row[name])
