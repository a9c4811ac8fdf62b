"""Generated tables of any length. The rule of each is the same at every length, and so is the least possible error."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

Table = tuple[pd.DataFrame, Any]


def entities(n_rows: int) -> Table:
    """12 numbers, 300 shops with a slope each, and 20,000 products of Zipf's law. Three traits of both multiply."""
    rule, rng = np.random.default_rng(0), np.random.default_rng(1)
    popularity = np.arange(1, 20_001) ** -1.3
    shop = rng.integers(300, size=n_rows)
    product = rng.choice(20_000, n_rows, p=popularity / popularity.sum())
    x = rng.standard_normal((12, n_rows), np.float32)
    traits = (rule.normal(size=(300, 3))[shop] * rule.normal(size=(20_000, 3))[product]).sum(1)
    logits = x[0] - np.abs(x[1]) + x[2] * x[3] + rule.normal(size=300)[shop] * x[4] + 0.7 * traits
    logits += 0.7 * rule.normal(size=20_000)[product]
    X = _frame(x).assign(shop=_named("shop", shop), product=_named("product", product))
    return X, rng.logistic(size=n_rows) < logits


def numbers(n_rows: int) -> Table:
    """200 numbers. A small network reads 30 of them, 10 more act in steps, and the rest are noise."""
    rule, rng = np.random.default_rng(0), np.random.default_rng(1)
    x = rng.standard_normal((200, n_rows), np.float32)
    weights = (rule.normal(size=(16, 30)) * (rule.random((16, 30)) < 0.2) * 0.6).astype(np.float32)
    logits = rule.normal(size=16).astype(np.float32) @ np.tanh(weights @ x[:30] + rule.normal(size=(16, 1)))
    for column in x[30:40]:
        logits += rule.normal() * (column > rule.normal())
    return _frame(x), rng.logistic(size=n_rows) < logits - np.median(logits)


def noisy(n_rows: int) -> Table:
    """Friedman's (1991) first function of 10 numbers, with a step in one of 8 regions, under noise of twice its sd."""
    rule, rng = np.random.default_rng(0), np.random.default_rng(1)
    x, region = rng.random((10, n_rows), np.float32), rng.integers(8, size=n_rows)
    signal = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    signal = signal + 3 * rule.normal(size=8)[region] * (x[5] > 0.7)
    return _frame(x).assign(region=_named("region", region)), signal + rng.normal(0, 10, n_rows)


TABLES: dict[str, Callable[[int], Table]] = {"entities": entities, "numbers": numbers, "noisy": noisy}


def _frame(columns: Any) -> pd.DataFrame:
    return pd.DataFrame(columns.T, columns=[f"x{at}" for at in range(len(columns))], copy=False)


def _named(prefix: str, codes: Any) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, [f"{prefix} {code}" for code in range(codes.max() + 1)])
