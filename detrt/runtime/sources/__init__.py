"""Where frames come from: images, video files, cameras and streams."""

from detrt.runtime.sources.finding import find_sources
from detrt.runtime.sources.frame import Frame
from detrt.runtime.sources.images import decode_image, read_image
from detrt.runtime.sources.media import IMAGE_SUFFIXES, list_images
from detrt.runtime.sources.source import Source

__all__ = ["IMAGE_SUFFIXES", "Frame", "Source", "decode_image", "find_sources", "list_images", "read_image"]
