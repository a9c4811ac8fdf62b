"""The data sets that work offline. data/CREDITS.md credits the three that ship here."""

from importlib.resources import files

from .base import TabularDataModule
from .source import MemoryTable, Source


def _from_sklearn(name: str) -> Source:
    from sklearn import datasets

    data = getattr(datasets, f"load_{name}")(as_frame=True)
    labels = data.target_names[data.target.to_numpy()]
    return Source(MemoryTable(data.data), labels, "class", origin=name, fingerprint=name)


def _from_package(name: str) -> Source:
    import pandas as pd

    with (files(__package__) / "data" / f"{name}.csv.gz").open("rb") as file:
        frame = pd.read_csv(file, compression="gzip")
    labels = frame.pop("class").to_numpy(dtype=str)
    return Source(MemoryTable(frame), labels, "class", origin=name, fingerprint=name)


class IrisDataModule(TabularDataModule):
    """Iris flowers: 150 rows, 4 columns, 3 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> IrisDataModule().raw()[0].shape
        (150, 4)
    """

    def load(self) -> Source:
        return _from_sklearn("iris")


class WineDataModule(TabularDataModule):
    """Wine cultivars: 178 rows, 13 columns, 3 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> WineDataModule().raw()[0].shape
        (178, 13)
    """

    def load(self) -> Source:
        return _from_sklearn("wine")


class DigitsDataModule(TabularDataModule):
    """Handwritten digits: 1,797 rows, 64 columns, 10 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> DigitsDataModule().raw()[0].shape
        (1797, 64)
    """

    def load(self) -> Source:
        return _from_sklearn("digits")


class BreastCancerDataModule(TabularDataModule):
    """Wisconsin breast cancer diagnoses: 569 rows, 30 columns, 2 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> BreastCancerDataModule().raw()[0].shape
        (569, 30)
    """

    def load(self) -> Source:
        return _from_sklearn("breast_cancer")


class VehicleDataModule(TabularDataModule):
    """Vehicle silhouettes, from the Turing Institute, Glasgow: 846 rows, 18 columns, 4 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> VehicleDataModule().raw()[0].shape
        (846, 18)
    """

    def load(self) -> Source:
        return _from_package("vehicle")


class SegmentDataModule(TabularDataModule):
    """Image segmentation: 2,310 rows, 19 columns, 7 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> SegmentDataModule().raw()[0].shape
        (2310, 19)
    """

    def load(self) -> Source:
        return _from_package("segment")


class SatimageDataModule(TabularDataModule):
    """Landsat satellite images: 6,435 rows, 36 columns, 6 classes.

    It takes the options of ``TabularDataModule``.

    Example:
        >>> SatimageDataModule().raw()[0].shape
        (6435, 36)
    """

    def load(self) -> Source:
        return _from_package("satimage")
