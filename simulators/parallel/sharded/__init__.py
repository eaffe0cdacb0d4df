"""ZeRO: data parallelism in which each rank keeps only its share of the model's state.

`wrapper.py` is what a user holds. `units.py` divides the model, `flat.py` moves one unit's
parameters and gradients, and `runtime.py` decides when. `portability.py` has the warnings, and the
other files are the checkpoints, for which `saving.py` is the place to start.
"""
