from pathlib import Path

import torch

from zoo.datamodules import TableDataModule, read_rows


def write(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def loaded(source, target="status", **options):
    data = TableDataModule(source, target, **options)
    data.setup()
    return data


def features(source, schema, **options):
    return torch.cat([schema.encoder.transform(chunk.rows) for chunk in read_rows(source, schema, **options)])
