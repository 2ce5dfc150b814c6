"""Our time beside the peers': `python -m benchmarks`."""

import os

# A command that is timed compiles afresh, as its first run does.
os.environ["TIML_CACHE_DIR"] = ""
