"""Revenue per view from a Parquet file, a batch at a time, with users as the resampled unit."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxboot as jb

rng = np.random.default_rng(0)
user = rng.integers(50_000, size=1_000_000)
views = 1 + rng.poisson(3, len(user))
revenue = rng.gamma(views, rng.lognormal(-2, 1, 50_000)[user])

accumulator = jb.Accumulator(jb.stats.ratio, num_resamples=500)
state = accumulator.init(0)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "events.parquet"
    pq.write_table(pa.table({"user": user + 2**60, "views": views, "revenue": revenue}), path)
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches():
            state = accumulator.update(state, (batch["revenue"], batch["views"]), ids=batch["user"])

print(f"{state.num_rows:,} rows")
print(accumulator.result(state).summary())
