"""
Experts that stay quantized, with a row per expert in every tensor. A pass unpacks only those that it routes to.

`module` and `products` compute, the `*_format` files know the bits, and the rest loads and saves.
"""
