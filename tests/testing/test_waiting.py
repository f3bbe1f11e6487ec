import anyio
import pytest

from stepfleet.testing import eventually, wait_until

pytestmark = pytest.mark.anyio


async def test_the_first_true_value_is_returned():
    values = iter([None, "sync", 0, "async", [], "blocking"])

    async def later():
        return next(values)

    assert await eventually(lambda: next(values)) == "sync"
    assert await eventually(lambda: later()) == "async"
    assert wait_until(lambda: next(values)) == "blocking"


async def test_giving_up_names_the_condition_and_its_last_value():
    with pytest.raises(TimeoutError, match=r"test_waiting.py:\d+; its last value was 0"):
        await eventually(lambda: 0, timeout=0.01)
    with pytest.raises(TimeoutError, match="for the kettle"):
        wait_until(lambda: False, timeout=0.01, what="the kettle")


async def test_a_condition_that_hangs_times_out():
    with pytest.raises(TimeoutError):
        await eventually(anyio.sleep_forever, timeout=0.01)


async def test_the_blocking_wait_refuses_an_async_condition():
    with pytest.raises(TypeError, match="eventually"):
        wait_until(anyio.sleep_forever)
