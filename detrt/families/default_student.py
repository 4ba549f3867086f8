"""The student that `distill` trains unless it is given another. Only this module says of which family it is."""

from detrt.families.faster_rcnn.mobilenet import imagenet_state
from detrt.families.faster_rcnn.student import StudentLearner, is_student, new_student

__all__ = ["StudentLearner", "imagenet_state", "is_student", "new_student"]
