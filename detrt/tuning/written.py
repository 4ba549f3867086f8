"""The files that a tuning writes: the model, its report, and the models of the front."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detrt.core.files import atomic, require_onnx_output, require_output


@dataclass(frozen=True)
class TuningFiles:
    model: Path
    front_folder: Path | None

    @property
    def report(self) -> Path:
        return self.model.with_suffix(".html")

    def require_writable(self, inputs: Sequence[Path]) -> None:
        """Refuses paths that cannot be written, or that would replace one of the `inputs`."""
        require_onnx_output(self.model, inputs)
        require_output(self.report, inputs)
        folder = self.front_folder
        if folder:
            require_output(folder / self.model.name if folder.exists() else folder)
            for earlier in self._front_files(folder):
                require_output(earlier, inputs)

    def write_model(self, source: Path) -> None:
        _copy(source, self.model)

    def write_report(self, page: str) -> None:
        with atomic(self.report) as draft:
            draft.write_text(page, encoding="utf-8")

    def write_front(self, sources: Sequence[Path]) -> None:
        """Replaces the front of an earlier run, which may have had more models."""
        folder = self.front_folder
        assert folder
        folder.mkdir(exist_ok=True)
        paths = [folder / f"{self.model.stem}.front-{number}.onnx" for number in range(len(sources))]
        for source, path in zip(sources, paths, strict=True):
            _copy(source, path)
        for earlier in set(self._front_files(folder)).difference(paths):
            earlier.unlink()

    def _front_files(self, folder: Path) -> list[Path]:
        pattern = rf"{re.escape(self.model.stem)}\.front-\d+"
        return [file for file in folder.glob("*.onnx") if re.fullmatch(pattern, file.stem)]


def _copy(source: Path, path: Path) -> None:
    with atomic(path) as draft:
        shutil.copyfile(source, draft)
