"""Which widths may change.

`selection` holds the user's options, `teachers` finds the submodules that are no part of the model, and `portable`
finds the widths that a Hugging Face config can describe.
"""
