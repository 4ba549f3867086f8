"""The folder beside the output that holds an unfinished run: its frames, their labels and its checkpoints."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from detrt.core.errors import DetrtError
from detrt.core.files import atomic
from detrt.core.manifest import reading
from detrt.distillation.footage import Shot
from detrt.distillation.teacher import Looks
from detrt.evaluation.passes import from_stored, to_stored

log = logging.getLogger(__name__)

_NOTES = "distill.json"
_LOCK = "distill.lock"
_FRAME_OPTIONS = {"--data", "--frames", "--duration"}
_FRAME_NOTES = ("shots", "footage", "watched")


class Workshop:
    """Each step's result is noted when it is whole, so a run goes on from its last one."""

    def __init__(self, output: Path) -> None:
        self.folder = output.with_suffix(".partial")
        self.frames = self.folder / "frames"
        self.checkpoint = self.folder / "student.pth"
        self._output = output
        self._notes: dict[str, Any] = {}

    @contextmanager
    def opened(self, identity: Mapping[str, str], resume: bool) -> Iterator[None]:
        """`identity` holds what must be the same for a run to go on. The folder goes when the block succeeds.

        It also goes after an error that came before any frames were drawn, as it then holds nothing.
        """
        self._require_resumable(resume)
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.folder / _LOCK, timeout=0))
            except TimeoutError:
                raise DetrtError(f"Another detrt distill is at work in {self.folder}. Wait for it to end.") from None
            if resume:
                self._read(identity)
            else:
                self.note(identity=dict(identity))
            try:
                yield
            except BaseException:
                if "shots" not in self._notes:
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
            shutil.rmtree(self.folder, ignore_errors=True)

    def discard(self) -> None:
        """After an error that the same command would meet again. Only a camera's frames are kept."""
        if not self.noted("watched"):
            self._notes.clear()
            return
        self.allow_other_options()
        log.warning("The camera's frames are kept in %s. To use them again, add --resume.", self.folder)

    def allow_other_options(self) -> None:
        """The run has come to nothing, so it may be resumed with other options, from its frames."""
        self.note(has_failed=True)

    def _go_back_to_frames(self, identity: Mapping[str, str]) -> None:
        for checkpoint in self.folder.glob("*.pth"):
            checkpoint.unlink()
        self._notes = {name: self.noted(name) for name in _FRAME_NOTES}
        self.note(identity=dict(identity))

    def _require_resumable(self, resume: bool) -> None:
        is_unfinished = (self.folder / _NOTES).is_file()
        if self.folder.exists() and not is_unfinished:
            raise DetrtError(f"{self.folder} is in the way of this run's own folder. Move it, or choose another -o.")
        if resume and not is_unfinished:
            state = f"{self._output} is finished" if self._output.exists() else "Leave out --resume to start"
            raise DetrtError(f"There is no {self.folder} to resume from. {state}.")
        if is_unfinished and not resume:
            raise DetrtError(f"{self.folder} holds an unfinished run. Add --resume to go on with it, or delete it.")

    def _read(self, identity: Mapping[str, str]) -> None:
        with self._reading():
            self._notes = json.loads((self.folder / _NOTES).read_bytes())
            saved = self._notes["identity"]
            names = sorted(saved.keys() | identity.keys())
            changed = [name for name in names if saved.get(name) != identity.get(name)]
        if changed and self.noted("has_failed") and _FRAME_OPTIONS.isdisjoint(changed):
            log.info("Starting again from the frames, with another %s.", ", ".join(changed))
            self._go_back_to_frames(identity)
        elif changed:
            changes = ", ".join(f"{name} was {saved.get(name, 'not given')}" for name in changed)
            cure = "Repeat its command, or delete it to start again."
            raise DetrtError(f"{self.folder} is from another run: {changes}. {cure}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with reading(self.folder / _NOTES, f"Delete {self.folder} to start again."):
            yield

    def noted(self, name: str) -> Any:
        return self._notes.get(name)

    def note(self, **notes: object) -> None:
        self._notes |= notes
        with atomic(self.folder / _NOTES) as draft:
            draft.write_text(json.dumps(self._notes))

    def empty_frames_folder(self) -> Path:
        shutil.rmtree(self.frames, ignore_errors=True)
        self.frames.mkdir()
        return self.frames

    def note_shots(self, sources: Sequence[Sequence[Shot]], **more: object) -> None:
        self.note(shots=[[(shot.path.name, shot.size) for shot in shots] for shots in sources], **more)

    def shots(self) -> list[list[Shot]]:
        with self._reading():
            return [
                [Shot(self.frames / Path(name).name, (width, height)) for name, (width, height) in shots]
                for shots in self._notes["shots"]
            ]

    def note_looks(self, looks: Looks, **more: object) -> None:
        both = looks.first, looks.second
        self.note(looks=[{shot.path.name: to_stored(found) for shot, found in look.items()} for look in both], **more)

    def looks(self, labels: Sequence[str]) -> Looks:
        shots = {shot.path.name: shot for source in self.shots() for shot in source}
        with self._reading():
            first, second = (
                {shots[name]: from_stored(entry, labels) for name, entry in look.items()}
                for look in self._notes["looks"]
            )
        return Looks(first, second)
