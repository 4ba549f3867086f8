"""What `inspect` can show of a model's inside. A family's subclass shows more."""

from detrt.core.errors import DetrtError
from detrt.datasets.coco import Dataset
from detrt.inspection.anatomy import Anatomy
from detrt.inspection.results import AnchorCoverage, AnchorShapes
from detrt.inspection.views import WHOLE, Findings, Question, View


class InnerViews:
    """As it is, it assumes nothing about the graph, and so suits a model of any family."""

    def __init__(self, model: Anatomy) -> None:
        self.model = model

    def stages(self) -> dict[str, set[str]]:
        """The model's stages in order, each with all the tensors that its result is computed from."""
        return {"network": self.model.before(*self.model.manifest.outputs)}

    def anchors(self) -> list[AnchorShapes]:
        return []

    def coverage(self, dataset: Dataset) -> AnchorCoverage:
        source = self.model.manifest.source
        raise DetrtError(f"--data shows how anchors cover boxes, and detrt finds none in {source}. Try detrt eval.")

    def follow(self, question: Question) -> Findings:
        """Runs the model on the question's frame, which can be done only once."""
        _, found, scaled = self.model.run(question.frame, [])
        pictures = {"detections": View(question, scaled, WHOLE).confident(found)}
        return Findings(pictures, {"detections": question.outcome(found)} if question.box else {})
