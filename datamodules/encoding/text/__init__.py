"""Free text: `choosing` picks the columns, `ridge` fits scores to their `ngrams`, and `column` keeps those."""
