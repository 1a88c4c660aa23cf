import asyncio
import contextlib
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankline_server.common.background import Backoff, all_of, first_of, in_thread


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 29, 31, 1000]), min_size=1, max_size=30))
def test_pauses_double_while_failures_come_quickly_and_end_after_a_calm(uptimes):
    now, streak = 0.0, 0
    backoff = Backoff(lambda: now)
    assert backoff.after_failure() == 0
    for uptime in uptimes:
        now += uptime
        streak = 0 if uptime > 30 else streak + 1
        pause = backoff.after_failure()
        assert pause == (streak and min(2**streak / 4, 30))
        now += pause


@pytest.mark.parametrize("together", [first_of, all_of])
def test_a_failure_ends_the_other_jobs_and_waits_for_no_thread(together):
    never, ended = threading.Event(), []

    async def endless():
        try:
            await in_thread(never.wait)
        finally:
            ended.append(True)

    async def failing():
        await in_thread(divmod, 1, 0)

    async def main():
        with pytest.raises(ZeroDivisionError):
            await together(endless(), failing())
        assert ended

    asyncio.run(main())
    never.set()


def test_a_job_that_misses_its_cancellation_is_cancelled_again():
    async def deaf_once():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(30)
        await asyncio.sleep(30)

    async def main():
        job = asyncio.ensure_future(deaf_once())
        assert await first_of(job, asyncio.sleep(0, "stop")) == "stop"
        assert job.cancelled()

    asyncio.run(main())
