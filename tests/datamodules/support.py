from pathlib import Path

import pandas as pd
import torch

from zoo.datamodules import DataReport, Encoder, TableDataModule, read_rows


def write(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def loaded(source, target="status", **options):
    data = TableDataModule(source, target, **options)
    data.setup()
    return data


def features(source, schema, **options):
    return torch.cat([schema.encoder.transform(chunk.rows) for chunk in read_rows(source, schema, **options)])


def fitted(cells):
    return Encoder.fit(pd.DataFrame({"a": cells}))


def values(cells, encoder=None):
    return (encoder or fitted(cells)).values(pd.DataFrame({"a": cells}), DataReport())[:, 0].tolist()
