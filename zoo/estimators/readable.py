"""A fitted estimator's feature importances and data summary, and its view in a notebook."""

from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from zoo.callbacks.records.history import Change
from zoo.estimators.encoding import TableEstimator
from zoo.fitting import model_size
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.importances import shuffled_shares
from zoo.output import printable

_SHOWN_COLUMNS = 10


class Readable(TableEstimator):
    """The importances are measured lazily, to keep a fit quick.

    A sample of the encoded training rows is kept until they are first read, saved or pickled, and is then dropped.
    """

    module_: TabularModule
    history_: list[Change]
    data_summary_: str
    # The importances, or the sample to measure them on, or None for a checkpoint without any: rows are then made up.
    _importances: list[float] | Tensor | None = None

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Each input column's share of the change in the answers when one column at a time is shuffled."""
        check_is_fitted(self)
        if not isinstance(shares := self._importances, list):
            self._importances = shares = [*shuffled_shares(self.module_, shares).values()]
        return np.array(shares)

    def __getstate__(self) -> Any:
        if isinstance(self._importances, Tensor):
            self._importances = self.feature_importances_.tolist() if hasattr(self, "module_") else None
        return super().__getstate__()

    def _html_repr(self) -> str:
        """What scikit-learn hands to a notebook. It has no script, and takes the notebook's colours."""
        if not hasattr(self, "module_"):
            return str(super()._html_repr())
        schema = schema_of(self.module_)
        shares = zip(schema.encoder.input_names, self.feature_importances_, strict=True)
        ranked = sorted((each for each in shares if each[1]), key=lambda each: -each[1])
        if len(rest := ranked[_SHOWN_COLUMNS:]) > 1:
            ranked[_SHOWN_COLUMNS:] = [(f"{len(rest):,} others", sum(share for _, share in rest))]
        rows = "".join(
            f'<tr><td>{_text(name)}</td><td>{share:.1%}</td><td><meter value="{share:.4f}"></meter></td></tr>'
            for name, share in ranked
        )
        folded = {"The data": self.data_summary_, "How it grew": "\n".join(map(str, self.history_))}
        details = "".join(
            f'<details><summary>{title}</summary><pre style="white-space: pre-wrap">{escape(lines)}</pre></details>'
            for title, lines in folded.items()
            if lines
        )
        return (
            f"<div><p>{_text(' '.join(repr(self).split()))} with {model_size(self.module_)}, "
            f"predicting {_text(schema.target.name)}</p>"
            f'<table><tr><th>column</th><th colspan="2">importance</th></tr>{rows}</table>{details}</div>'
        )


def _text(text: str) -> str:
    """Marked as code, so that a notebook does not take dollar signs for a formula."""
    return f"<code>{escape(printable(text))}</code>"
