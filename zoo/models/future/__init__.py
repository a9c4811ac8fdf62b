"""Forecasts that continue a trained model's answers after its training dates.

`residuals` gathers what the model would miss on its training rows if their dates were in the future, by entity and
by step of time. `backtests` forecasts those series. `zoo.datamodules.encoding.future` stores and applies the result.
"""

from zoo.models.future.residuals import Residuals

__all__ = ["Residuals"]
