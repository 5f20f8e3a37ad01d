"""Step 2 of a bootstrap: the kernels that turn resamples into replicates, and the choice of one.

Start at ``engine.py``. ``plan.py`` picks a replicator from ``sums.py``, ``weights.py``,
``sweeps.py`` or ``host.py``, and ``batches.py`` runs it.
"""
