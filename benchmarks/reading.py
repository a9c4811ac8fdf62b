"""Time and peak memory of reading and encoding a generated table, beside ``pandas.read_csv``.

    python -m benchmarks.reading

Each figure is from the faster of two fresh processes on one thread. Memory is the peak beyond the imports (Linux).
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

from zoo.datamodules import ArrayDataModule, TableDataModule


def generate(rows: int, numbers: int, categories: int) -> pa.Table:
    rng = np.random.default_rng(0)
    words = pa.array(["north", "south", "east", "west", "centre"])
    columns = {f"n{at}": (100 * rng.normal(size=rows)).round(3) for at in range(numbers)}
    columns |= {f"c{at}": words.take(rng.integers(0, 5, rows)) for at in range(categories)}
    return pa.table(columns | {"class": words.take(rng.integers(0, 5, rows))})


def memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(reader: str, path: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    before, start = memory_mb("VmRSS"), time.process_time()
    if reader == "pandas":
        pd.read_csv(path)
    elif reader == "array":
        x = np.load(path)
        ArrayDataModule(x, np.arange(len(x)) % 7).setup()
    else:
        TableDataModule(path, "class").setup()
    return time.process_time() - start, memory_mb("VmHWM") - before


def in_fresh_process(reader: str, path: Path) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return min(pool.apply(measure, (reader, path)) for _ in range(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    most = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        print("| CSV of 50 columns | rows | seconds | pandas seconds | ratio | peak MB | pandas peak MB |")
        print("| --- " * 7 + "|")
        for rows, categories in ((most // 10, 0), (most, 0), (most // 10, 10), (most, 10)):
            table = generate(rows, 49 - categories, categories)
            pa.csv.write_csv(table, path, pa.csv.WriteOptions(quoting_style="none"))
            (ours, peak), (theirs, their_peak) = (in_fresh_process(each, path) for each in ("zoo", "pandas"))
            print(
                f"| {49 - categories} numbers, {categories} categories | {rows:,} | {ours:.2f} | {theirs:.2f} "
                f"| {ours / theirs:.2f} | {peak:.0f} | {their_peak:.0f} |"
            )

        table = generate(581_012, 54, 0)
        array = table.drop_columns("class").to_pandas().to_numpy(np.float32)
        pa.csv.write_csv(table, path)
        pa.parquet.write_table(table, path.with_suffix(".parquet"))
        np.save(path.with_suffix(".npy"), np.ascontiguousarray(array))
        print("\n| 581,012 × 54 from | seconds | peak MB | times the float32 table |\n" + "| --- " * 4 + "|")
        for reader, suffix in (("zoo", ".csv"), ("zoo", ".parquet"), ("array", ".npy")):
            seconds, peak = in_fresh_process(reader, path.with_suffix(suffix))
            print(f"| {suffix[1:]} | {seconds:.2f} | {peak:.0f} | {peak * 2**20 / array.nbytes:.2f} |")


if __name__ == "__main__":
    main()
