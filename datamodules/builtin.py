"""The data sets that work offline. data/CREDITS.md credits the three that ship here."""

from importlib.resources import files
from typing import ClassVar

import pandas as pd

from .base import TabularDataModule
from .source import MemoryTable, Source


class _BuiltIn(TabularDataModule):
    """Loads the set `_name` from the files that ship here, or else from those of scikit-learn."""

    _name: ClassVar[str]

    def load(self) -> Source:
        if (shipped := files(__package__) / "data" / f"{self._name}.csv.gz").is_file():
            with shipped.open("rb") as file:
                frame = pd.read_csv(file, compression="gzip")
            labels = frame.pop("class").to_numpy(dtype=str)
        else:
            from sklearn import datasets

            data = getattr(datasets, f"load_{self._name}")(as_frame=True)
            frame, labels = data.data, data.target_names[data.target.to_numpy()]
        return Source(MemoryTable(frame), labels, "class", origin=self._name, fingerprint=self._name)


class IrisDataModule(_BuiltIn):
    """Iris flowers: 150 rows, 4 columns, 3 classes. See `TabularDataModule` for options.

    Example:
        >>> IrisDataModule().raw()[0].shape
        (150, 4)
    """

    _name = "iris"


class WineDataModule(_BuiltIn):
    """Wine cultivars: 178 rows, 13 columns, 3 classes. See `TabularDataModule` for options.

    Example:
        >>> WineDataModule().raw()[0].shape
        (178, 13)
    """

    _name = "wine"


class DigitsDataModule(_BuiltIn):
    """Handwritten digits: 1,797 rows, 64 columns, 10 classes. See `TabularDataModule` for options.

    Example:
        >>> DigitsDataModule().raw()[0].shape
        (1797, 64)
    """

    _name = "digits"


class BreastCancerDataModule(_BuiltIn):
    """Wisconsin breast cancer diagnoses: 569 rows, 30 columns, 2 classes. See `TabularDataModule` for options.

    Example:
        >>> BreastCancerDataModule().raw()[0].shape
        (569, 30)
    """

    _name = "breast_cancer"


class VehicleDataModule(_BuiltIn):
    """Vehicle silhouettes, from the Turing Institute, Glasgow: 846 rows, 18 columns, 4 classes.

    See `TabularDataModule` for options.

    Example:
        >>> VehicleDataModule().raw()[0].shape
        (846, 18)
    """

    _name = "vehicle"


class SegmentDataModule(_BuiltIn):
    """Image segmentation: 2,310 rows, 19 columns, 7 classes. See `TabularDataModule` for options.

    Example:
        >>> SegmentDataModule().raw()[0].shape
        (2310, 19)
    """

    _name = "segment"


class SatimageDataModule(_BuiltIn):
    """Landsat satellite images: 6,435 rows, 36 columns, 6 classes. See `TabularDataModule` for options.

    Example:
        >>> SatimageDataModule().raw()[0].shape
        (6435, 36)
    """

    _name = "satimage"
