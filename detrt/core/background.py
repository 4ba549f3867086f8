"""Overlaps capture, inference and drawing, by running an iterator in a thread of its own."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 10  # for the item in hand; a camera's read may never return


def in_background(items: Iterable[T], *, depth: int = 1, drop: bool = False) -> Generator[T, None, None]:
    """Yields `items`, which are produced at most `depth` ahead. With `drop`, new ones push out the old.

    An error in the producer is raised here, after the items that came before it.
    """
    ready: deque[T] = deque(maxlen=depth)
    changed = threading.Condition()
    failure: list[BaseException] = []
    finished = False  # by the producer
    abandoned = False  # by the consumer

    def produce() -> None:
        nonlocal finished
        try:
            for item in items:
                with changed:
                    ready.append(item)
                    changed.notify_all()
                    changed.wait_for(lambda: drop or abandoned or len(ready) < depth)
                    if abandoned:
                        break
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            failure.append(error)
        with changed:
            finished = True
            changed.notify_all()

    thread = threading.Thread(target=produce, name="detrt-background", daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: ready or finished)
                if not ready:
                    break
                item = ready.popleft()
                changed.notify_all()
            yield item
        if failure:
            raise failure[0]
    finally:
        with changed:
            abandoned = True
            changed.notify_all()
        thread.join(_JOIN_SECONDS)
