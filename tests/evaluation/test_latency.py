from functools import partial

from detrt.evaluation.latency import take_turns


def test_the_order_rotates_and_the_warm_up_does_not_count():
    calls = []
    contenders = {name: partial(lambda name, item: calls.append(f"{name}{item}"), name) for name in "ab"}
    times = take_turns(contenders, [1, 2], warm_up=1)
    assert calls == ["a1", "b1", "b1", "a1", "a2", "b2"]
    assert [len(each) for each in times.values()] == [2, 2]
