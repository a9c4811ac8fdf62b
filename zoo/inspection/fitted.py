"""What the inspection functions take: a trained module, or a fitted estimator."""

from copy import deepcopy
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch

from zoo.models.base import TabularModule

if TYPE_CHECKING:
    from zoo.estimators.base import ZooEstimator

Fitted: TypeAlias = "TabularModule | ZooEstimator"
Model = TypeVar("Model", bound=TabularModule)


def module_of(model: Fitted) -> TabularModule:
    if isinstance(model, TabularModule):
        return model
    # Not at the top, so that the command does not wait for scikit-learn.
    from sklearn.utils.validation import check_is_fitted

    from zoo.estimators.base import ZooEstimator

    if not isinstance(model, ZooEstimator):
        raise TypeError(
            f"Give one of the zoo's models or estimators, not a {type(model).__name__}. "
            "A Pipeline has its estimator at [-1], and a search as best_estimator_."
        )
    check_is_fitted(model)
    return model.module_


def frozen_copy(model: Model, dtype: torch.dtype) -> Model:
    """A copy on the CPU, in eval mode, whose weights take no gradients. It shares the schema, which may be large."""
    return deepcopy(model, {id(model.schema): model.schema}).to("cpu", dtype).eval().requires_grad_(False)
