import enum
import random
import re

import pytest

from stepfleet import ToolResult
from stepfleet.core.text import cut
from stepfleet.core.tool import ErrorCode
from stepfleet.tools.results import fit_step, render


class Status(enum.StrEnum):
    OPEN = "open"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('say "hi"', 'say "hi"'),
        (Status.OPEN, "open"),
        ("a\ud800", "a\ufffd"),
        (b"ok\xff", "ok\ufffd"),
        (None, "(no output)"),
        (" \n", "(no output)"),
        (0, "0"),
        ([], "[]"),
        ({"é": {1}}, '{"é":[1]}'),
    ],
)
def test_a_value_becomes_text(value, text):
    assert render(value) == text and type(render(value)) is str


def test_the_largest_results_are_cut_and_small_ones_stay_whole():
    results = [ToolResult("a" * 9000, ErrorCode.EXCEPTION, 2.0), ToolResult("small"), ToolResult("b" * 5000)]
    first, small, last = fit_step(results, 2005)
    assert small.content == "small" and (first.error, first.seconds) == (ErrorCode.EXCEPTION, 2.0)
    assert 990 <= len(first.content) <= 1010 and 990 <= len(last.content) <= 1010
    assert len(results[0].content) == 9000
    assert fit_step(results, 14_005) == results


def test_results_fit_and_a_second_cut_counts_from_the_original():
    rng = random.Random(1)
    for _ in range(300):
        texts = [rng.choice("xé語😀") * rng.choice([3, 400, 20_000]) for _ in range(rng.randint(1, 6))]
        results = [ToolResult(cut(text, 5000)) for text in texts]
        for limit in (rng.randint(2000, 9000), rng.randint(400, 2000)):
            results = fit_step(results, limit)
            assert sum(len(each.content.encode()) for each in results) <= limit
        for text, result in zip(texts, results, strict=True):
            if result.content != text:
                head, missing, total, tail = re.split(r"\n\[truncated: (\S+) of (\S+) bytes cut\]\n", result.content)
                assert int(total.replace(",", "")) == len(text.encode())
                lost = len(text.encode()) - len((head + tail).encode())
                assert 0 <= lost - int(missing.replace(",", "")) <= 6  # `cut` leaves split characters uncounted.


def test_no_result_is_emptied_to_fit():
    fitted = fit_step([ToolResult("x" * 500)] * 50 + [ToolResult("ok")], 100)
    assert {each.content for each in fitted} == {"\n[truncated: 500 of 500 bytes cut]\n", "ok"}
