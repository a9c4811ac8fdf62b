"""Sizes beyond which a table is refused."""

MAX_COLUMNS = 20_000
MAX_FEATURES = 50_000
MAX_CLASSES = 2_000
MAX_CATEGORIES = 200  # features for one column; its rarer categories get none


def check_limit(count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are more than the limit of {limit:,}: {advice}.")
