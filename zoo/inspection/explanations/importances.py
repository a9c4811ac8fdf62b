"""Which of the user's columns matter to a model."""

from typing import Any

from zoo.datamodules import DataReport, as_raw, sample_weights, take
from zoo.inspection.fitted import Fitted, module_of
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.importances import sampled_positions, shuffled_shares


def feature_importances(
    model: Fitted, rows: Any = None, report: DataReport | None = None, sample_weight: Any = None
) -> dict[str, float]:
    """Each input column's share of the change in the model's answers when one column at a time is shuffled.

    The shares add up to 1, unless the model ignores every column. They are in the columns' order.

    Args:
        model: Any of the zoo's models or estimators, trained.
        rows: Raw rows. Without them, an estimator gives its `feature_importances_`, and for a module rows are made
            up from each column's range and categories.
        report: Counts the sampled cells that are amiss. Without it, they raise one `DataWarning`.
        sample_weight: How much each of `rows` counts.

    Example:
        >>> import numpy as np
        >>> from zoo.estimators import GALRegressor
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> feature_importances(GALRegressor(random_state=0).fit(X, X[:, 1]), X)["x1"] > 0.9
        True
    """
    module = module_of(model)
    encoder = schema_of(module).encoder
    if rows is None:
        if isinstance(model, TabularModule):
            return shuffled_shares(module)
        return dict(zip(encoder.input_names, model.feature_importances_.tolist(), strict=True))
    if len(rows := as_raw(rows)) < 2:
        raise ValueError(f"Shuffling a column takes at least 2 rows, not {len(rows)}.")
    weight = sample_weights(sample_weight, len(rows))
    sample = take(rows, sampled_positions(encoder, len(rows), weight))
    return shuffled_shares(module, encoder.transform(sample, report))
