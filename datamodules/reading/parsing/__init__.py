"""Numbers, dates and durations from the ways in which people write them."""
