"""Whether the next call fits the budgets, and how large it may be."""

from stepfleet.core.head import WorstCase
from stepfleet.core.model import Request
from stepfleet.guards.breaker import Stop
from stepfleet.guards.budget import check_steps
from stepfleet.worker.attempt import Attempt


def plan_unaided(attempt: Attempt, request: Request) -> WorstCase | Stop | None:
    """The plan from the checkpoint alone, or `None` near a ceiling, where the input must be counted."""
    spent, terms = attempt.thread.spent, attempt.runtime.terms
    if not request.wrap_up and (stop := check_steps(attempt.budgets, spent)):
        return stop
    if (bound := attempt.runtime.model.bound_input(request)) is None:
        return None
    fitted = terms.fit(attempt.budgets, spent, bound, wrap_up=request.wrap_up)
    return fitted if terms.is_roomy(fitted) else None


async def plan_by_count(attempt: Attempt, request: Request) -> WorstCase | Stop:
    """Raises `ModelError` or `TimeoutError`."""
    model = attempt.runtime.model
    counted = await attempt.journal.interruptible(model.count_input(request), attempt.seconds_left())
    return attempt.runtime.terms.fit(attempt.budgets, attempt.thread.spent, counted, wrap_up=request.wrap_up)
