"""A table with every kind of column, and names that break careless quoting."""

from copy import deepcopy

import numpy as np
import pandas as pd
import torch

INCOME = 'income "$x^2$" <b>'
COLOUR = "颜色'''\nimport os"
COLOURS = ["red", "dark, blue}", "it's", "in", "\x1b[31m</pre><script>"]


def messy_table(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows).astype(float),
            INCOME: np.exp(rng.normal(10, 1.5, n_rows)).round(2),
            "tiny": rng.normal(0, 1e-9, n_rows),
            "label": rng.normal(1e6, 1, n_rows).round(1),
            COLOUR: rng.choice(COLOURS, n_rows),
            "member": rng.random(n_rows) < 0.5,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n_rows), "D"),
            "flagged": np.where(rng.random(n_rows) < 0.5, 1.0, np.nan),
            "constant": 3,
        }
    )
    rich, red = np.log(table[INCOME]) - 10, table[COLOUR].isin(COLOURS[:2])
    table["amount"] = 500 + 40 * rich + table.age + 60 * red + rng.normal(0, 5, n_rows)
    table["status"] = np.where(
        rich + (table.age - 50) / 15 > 0.5, "<i>good</i>", np.where(red, "bad", "so so")
    )
    for name in ("age", INCOME, COLOUR, "joined"):
        table.loc[rng.random(n_rows) < 0.1, name] = None
    return table


def new_rows(n_rows=300):
    """Also with gaps where training had none, a new category, and values far out of range."""
    rows = messy_table(n_rows, seed=1)
    rows.loc[::7, "tiny"] = rows.loc[::11, "label"] = np.nan
    rows.loc[::13, COLOUR] = "never seen"
    rows.loc[::17, "age"] = -500
    return rows


def with_random_gates(model, n_columns, seed):
    """A copy whose gates each read `n_columns` columns."""
    model, generator = deepcopy(model), torch.Generator().manual_seed(seed)
    encoder = model.schema.encoder
    owners = encoder.owners
    with torch.no_grad():
        for weights in model.gate_weight:
            read = torch.isin(owners, torch.randperm(len(encoder.columns), generator=generator)[:n_columns])
            weights.copy_(3 * torch.randn(len(weights), generator=generator) * read)
        model.gate_bias.normal_(generator=generator)
    return model
