"""
GPU memory that holds the offloaded experts which are in use. The weights in RAM stay the truth.

`directory` decides which experts have a slot, and `slots` holds their rows. `fused` and `separate` run a layer on
them. `layers` finds the experts of a model, `sizing` shares the memory out, and `attachment` puts it all in place.
"""
