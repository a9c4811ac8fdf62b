"""Removing and copying the children of a ModuleList or a Sequential, which a `StackEdit` describes.

- `children` rearranges them, and renumbers what knows its own position.
- `depth` finds the fields of a Hugging Face config that give their number.
- `restacking` applies an edit with both, and works out the edit that a state dict calls for.
- `numbering` keeps the names that layers had when the run began.

Which children are residual blocks is for `layers.tracing.stacks` to find.
"""
