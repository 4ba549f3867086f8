import itertools
import threading

import pytest

from detrt.core.background import in_background


def test_keeps_order_and_raises_after_what_came_before():
    def items():
        yield from range(100)
        raise ValueError("at the end")

    seen = []
    with pytest.raises(ValueError, match="at the end"):
        seen.extend(in_background(in_background(items(), depth=2)))
    assert seen == list(range(100))


def test_the_producer_works_while_the_consumer_does():
    second = threading.Event()

    def items():
        yield 0
        second.set()
        yield 1

    stage = in_background(items())
    assert next(stage) == 0
    assert second.wait(30)
    assert list(stage) == [1]


def test_dropping_keeps_only_the_newest():
    taken, done = threading.Event(), threading.Event()

    def items():
        yield 0
        taken.wait(30)
        yield from range(1, 50)
        done.set()

    stage = in_background(items(), drop=True)
    assert next(stage) == 0
    taken.set()
    assert done.wait(30)
    assert list(stage) == [49]


def test_closing_stops_every_thread_and_closes_the_source():
    source = (number for number in itertools.count())
    before, stage = threading.active_count(), in_background(in_background(source))
    next(stage)
    stage.close()
    assert threading.active_count() == before
    assert source.gi_frame is None
