"""What a user may name as a source, and the readers of images and video files."""

from detrt.video.frame import Frame
from detrt.video.sources.finding import find_sources
from detrt.video.sources.images import decode_image, read_image
from detrt.video.sources.media import IMAGE_SUFFIXES, list_images
from detrt.video.sources.source import Source

__all__ = ["IMAGE_SUFFIXES", "Frame", "Source", "decode_image", "find_sources", "list_images", "read_image"]
