"""Time zones. A moment is read on its column's local clock, since weekdays and rush hours follow that and not UTC.

The clock is ``Spelling.zone``, and ``local_clock`` defines the reading. This file does the same for whole columns.
"""

import re

import numpy as np
import pandas as pd
from babel.core import get_global
from numpy.typing import NDArray

Moments = NDArray[np.datetime64]
#: Hours ahead of UTC, NaN for a cell that names no zone.
Offsets = NDArray[np.float64]

_NAMED = {"Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3}
_NAMED |= {"JST": 9, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
_O_CLOCK = ("", "UHR", "UUR", "H")
_HOUR = np.timedelta64(3600_000_000, "us")


def hours_ahead(zone: str) -> float:
    """The offset that follows a time: NaN if there is none, and infinite if the text is no zone.

    UTC+2 is two hours ahead, as people mean it; dateutil and POSIX read it the other way.
    """
    if offset := re.fullmatch(r"(?i)(?:UTC|GMT)? ?([-+])(\d\d?):?(\d\d)?(?: [(A-Z].*)?", zone):
        return float(f"{offset[1]}{int(offset[2]) + int(offset[3] or 0) / 60}")
    return np.nan if zone.upper() in _O_CLOCK else _NAMED.get(zone.upper(), np.inf)


def offsets_in(zone: str, utc: Moments) -> Offsets:
    # pandas overflows on a placeholder for "never", such as 9999-12-31.
    utc = utc.clip(np.datetime64("1700-01-01", "us"), np.datetime64("2200-01-01", "us"))
    local = pd.DatetimeIndex(utc, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
    return np.asarray((local - utc) / _HOUR)


def shifted(moments: Moments, hours: Offsets) -> Moments:
    return np.asarray(moments + np.round(3600 * np.nan_to_num(hours)).astype("timedelta64[s]"))


def on_clock(written: Moments, offsets: Offsets, zone: str | None) -> Moments:
    """Converts moments, each written at its own offset, to the clock of ``zone``."""
    if zone is None or np.isnan(offsets).all():
        return written
    change = offsets_in(zone, shifted(written, -offsets)) - offsets
    return shifted(written, np.where(np.abs(change) == 1, 0, change) if zone[0] in "+-" else change)


def find_zone(written: Moments, offsets: Offsets) -> str | None:
    """The zone of cells that give only their offsets, or None if no one zone explains them all."""
    known = ~np.isnan(offsets) & ~np.isnat(written)
    utc, offsets = shifted(written, -offsets)[known], offsets[known]
    if not len(offsets) or np.ptp(offsets) > 1:
        return None
    if not np.ptp(offsets):
        minutes = round(60 * abs(offsets[0]))
        return f"{'-' if offsets[0] < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}"
    # Summer time begins or ends among them. Babel has one well-known zone for each set of rules.
    zones = sorted(
        map(str, get_global("windows_zone_mapping").values()), key=lambda zone: "Europe" not in zone
    )
    return next((zone for zone in zones if (offsets_in(zone, utc) == offsets).all()), None)
