"""Choosing what to remove.

`surgeon` ranks the units within one width, and `cuts` orders them across widths. `aiming` meets a budget in latency,
and `dropping` sets whole blocks against units.
"""
