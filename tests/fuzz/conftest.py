"""Each fuzzer runs a fixed number of seeded cases, or for CONSENSUS_FUZZ_SECONDS.

CONSENSUS_FUZZ_START is the number of the first case, which is how a failure is run again.
"""

import os
import time
import traceback
from collections import Counter
from itertools import count, takewhile
from random import Random

import pytest

from engine.errors import StudioError

_LONGEST_MESSAGE = 3000


def _numbers(cases):
    start = int(os.environ.get("CONSENSUS_FUZZ_START", "0"))
    if not (seconds := os.environ.get("CONSENSUS_FUZZ_SECONDS")):
        return range(start, start + cases)
    deadline = time.monotonic() + float(seconds)
    return takewhile(lambda _: time.monotonic() < deadline, count(start))


def _outcome(case, number):
    try:
        case(Random(number))
    except StudioError as error:
        message = str(error)
    else:
        return "accepted"
    assert len(message) < _LONGEST_MESSAGE, message[:200]
    return "refused"


@pytest.fixture
def fuzz(record_property):
    """Run `case(random)`, which returns or refuses. Each place that fails is reported once."""

    def run(case, cases):
        outcomes, faults, slowest_s = Counter(), {}, 0
        for number in _numbers(cases):
            started = time.process_time()
            try:
                outcomes[_outcome(case, number)] += 1
            except Exception as error:  # noqa: BLE001 (these are what is looked for)
                place = traceback.extract_tb(error.__traceback__)[-1]
                text = "".join(
                    line[:500] for line in traceback.format_exception(error, limit=-3, chain=False)
                )
                faults.setdefault((place.filename, place.lineno), f"case {number}: {text}")
            slowest_s = max(slowest_s, time.process_time() - started)
        record_property("cases", {**outcomes, "slowest_s": slowest_s})
        assert not faults, "\n".join(faults.values())
        assert outcomes.keys() == {"accepted", "refused"}

    return run
