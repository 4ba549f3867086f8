"""The JSON file beside an engine. The plan itself stays plain, so that trtexec and Triton load it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from detrt.core.errors import DetrtError
from detrt.core.files import atomic, require_file, sha256
from detrt.core.manifest import Manifest, reading, require_valid, without_version
from detrt.core.precisions import PRECISIONS
from detrt.cuda.driver import Device
from detrt.engines.fallbacks import SAFEGUARDS, BuildSettings
from detrt.engines.library import STANDARD, TITLES, Library
from detrt.engines.plugins import LOADABLE_PLUGINS
from detrt.engines.rebuilding import BuildRequest, is_request, rebuild_command

FORMAT_VERSION = 2


def sidecar_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def _request_of_version_1(fields: dict[str, Any]) -> BuildRequest:
    """Version 1 did not record how the engine was asked for. This is what its other fields tell."""
    could_use_plugins = fields["library"] == STANDARD
    return {"precision": fields["precision"], "no_plugins": could_use_plugins and not fields["plugins"]}


@dataclass(frozen=True)
class Sidecar:
    """How an engine was built, with its manifest. `build_engine` returns it.

    Example:
        sidecar = build_engine("model.onnx")
        print(sidecar.precision, sidecar.checked, sidecar.manifest.labels)
    """

    manifest: Manifest
    model: str  # the ONNX file's name
    precision: str
    library: str
    version: str
    capability: int
    sha256: str  # of the plan
    plugins: dict[str, str]  # name to version
    checked: bool
    # Until the first load: frames (base64 JPEG) and the FP32 model's detections in them.
    references: list[dict[str, Any]] = field(default_factory=list)
    safeguards: list[str] = field(default_factory=list)  # the safer settings that the build had to use
    failed_precision: str | None = None  # the one that was tried first, if the build had to give it up
    request: BuildRequest = field(default_factory=dict)

    @property
    def description(self) -> str:
        """Such as "FP16", or "FP32 in place of FP16, no plugins"."""
        settings = BuildSettings(self.precision, bool(self.plugins), tuple(self.safeguards), self.failed_precision)
        return str(settings)

    def rebuild_command(self, engine: Path) -> str:
        return rebuild_command(engine, self.model, self.request)

    def save(self, engine: Path) -> None:
        data = {"format_version": FORMAT_VERSION, **asdict(self), "manifest": self.manifest.to_dict()}
        with atomic(sidecar_path(engine)) as draft:
            draft.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, engine: Path) -> "Sidecar":
        """Reads the sidecar of `engine`, and makes sure that the two belong together."""
        require_file(engine)
        path = sidecar_path(engine)
        if not path.is_file():
            raise DetrtError(f"{path} is missing. Copy it along with {engine.name}, or run detrt build again.")
        with reading(path, "Build the engine again."):
            fields = without_version(json.loads(path.read_bytes()), FORMAT_VERSION, path)
            fields["manifest"] = Manifest.from_dict(fields["manifest"], path)
            if "request" not in fields:
                fields["request"] = _request_of_version_1(fields)
            sidecar = cls(**fields)
            require_valid(
                sidecar,
                model=isinstance(sidecar.model, str),
                precision=sidecar.precision in PRECISIONS,
                library=sidecar.library in TITLES,
                plugins=isinstance(sidecar.plugins, dict),
                references=isinstance(sidecar.references, list),
                safeguards=isinstance(sidecar.safeguards, list) and set(sidecar.safeguards) <= SAFEGUARDS.keys(),
                failed_precision=sidecar.failed_precision in (None, *PRECISIONS),
                request=is_request(sidecar.request),
            )
        if sha256(engine) != sidecar.sha256:
            raise DetrtError(
                f"{engine} is damaged, or {path.name} belongs to another engine. "
                f"Copy both again, or rebuild it: {sidecar.rebuild_command(engine)}"
            )
        return sidecar

    def require_match(self, engine: Path, library: Library, device: Device) -> None:
        """Makes sure that this machine's TensorRT, GPU and plugins are those that the engine was built for."""
        same_library = self.library == library.name and self.version == library.version
        if not same_library or self.capability != device.capability:
            raise DetrtError(
                f"{engine} was built with {TITLES[self.library]} {self.version} for sm_{self.capability}, but "
                f"this machine has {library} and sm_{device.capability}. Rebuild it: {self.rebuild_command(engine)}"
            )
        for name, version in self.plugins.items():
            if (name, version) not in LOADABLE_PLUGINS:
                raise DetrtError(
                    f"{engine} needs version {version} of the plugin {name}, which this detrt does not have. "
                    f"Rebuild it: {self.rebuild_command(engine)}"
                )
