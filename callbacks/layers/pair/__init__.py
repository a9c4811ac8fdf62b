"""The engine for one dense width: two Linear layers with an element-wise activation between them.

`pair` is its entry point. `layout` identifies the activation, and `quadratic` approximates the loss to second order.
From that approximation `new_units` fits units to add, and `removal` chooses units to take out.
"""
