"""The Python sides of `compare.py`.

A job is a function of one of these modules. It takes what JSON can hold, and returns a dict with
its `seconds`, which leave out its start-up, and whatever results are to be compared.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

GPT2 = "openai-community/gpt2"
# This is before any library is imported, which is part of a start-up.
STARTED = time.perf_counter()

Result = dict[str, Any]


def once(call: Callable[[], Any]) -> Result:
    """The time of one call, with the array that it returns as `metric`."""
    start = time.perf_counter()
    metric = call().tolist()
    return {"seconds": time.perf_counter() - start, "metric": metric}


def typical(call: Callable[[], object]) -> Result:
    """The median of a second's worth of warm calls, and of at least three."""
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times)}
