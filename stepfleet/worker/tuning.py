"""Settings for a process that does nothing but serve. They are global, so a `Worker` does not apply them itself."""

import gc
import resource
from contextlib import suppress


def tune_process() -> None:
    # Each step in flight holds a connection to the provider, and the usual soft limit is 1,024 or 256.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else max(soft, 65_536), hard))
    gc.freeze()  # What was imported lives as long as the process, so collections need not walk it.
    # Steps in flight outlive the default threshold, and would be walked again and again although few become cycles.
    gc.set_threshold(20_000, 10, 10)
