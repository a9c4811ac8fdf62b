"""Why a model answers as it does: for one row, and over all of them."""
