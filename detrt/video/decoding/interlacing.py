"""Deinterlaces video."""

from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def _size_and_format(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class _Yadif(Generic[T]):
    """FFmpeg's filter, for frames of one size and format. It gives each frame back when it has seen the next."""

    def __init__(self, first: Any) -> None:
        from av.filter import Graph

        self.size_and_format = _size_and_format(first)
        self._tags: deque[T] = deque()
        self._graph = Graph()
        source = self._graph.add_buffer(
            width=first.width, height=first.height, format=first.format, time_base=Fraction(1, 1000)
        )
        yadif = self._graph.add("yadif", "deint=interlaced")
        self._graph.link_nodes(source, yadif, self._graph.add("buffersink")).configure()

    def push(self, tag: T, frame: Any) -> Iterator[tuple[T, Any]]:
        self._tags.append(tag)
        self._graph.push(frame)
        return self._finished()

    def drain(self) -> Iterator[tuple[T, Any]]:
        self._graph.push(None)
        return self._finished()

    def _finished(self) -> Iterator[tuple[T, Any]]:
        while self._tags:
            try:
                frame = self._graph.pull()
            except (BlockingIOError, EOFError):
                return
            yield self._tags.popleft(), frame


def deinterlaced(frames: Iterable[tuple[T, Any]]) -> Iterator[tuple[T, Any]]:
    """One frame for each, with its tag. Progressive video passes with no delay, as does a None for a frame."""
    yadif: _Yadif[T] | None = None
    for tag, frame in frames:
        if yadif and (frame is None or _size_and_format(frame) != yadif.size_and_format):
            yield from yadif.drain()
            yadif = None
        if yadif is None and frame is not None and frame.interlaced_frame:
            yadif = _Yadif(frame)
        if yadif:
            yield from yadif.push(tag, frame)
        else:
            yield tag, frame
    if yadif:
        yield from yadif.drain()
