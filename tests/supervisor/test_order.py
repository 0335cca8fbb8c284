"""`serial_by` under several workers."""

import pytest

from tests.support.servers import wait_until

from .functions import open_gate, ordered, started
from .worker import Worker, wait_until_left

pytestmark = pytest.mark.slow


def in_line(line):
    return [key for key in started() if key[0] == line]


def test_each_line_keeps_its_order_and_one_that_hangs_holds_no_other():
    numbers = [f"{number:02}" for number in range(25)]
    with Worker("--processes=4"), Worker("--processes=4"):
        for number in numbers:
            for line in "habc":
                ordered.later(line + number, "wait" if line == "h" else "nothing")
        wait_until(lambda: len(started()) >= 3 * 25 + 1, "the other lines")
        assert in_line("h") == ["h00"]
        open_gate()
        wait_until_left()
    for line in "habc":
        assert in_line(line) == [line + number for number in numbers]
