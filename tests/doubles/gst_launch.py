"""gst-launch-1.0 on the system's Python, with software elements in place of the Jetson's."""

import re
import sys

import gi

gi.require_version("Gst", "1.0")
from gi.repository import Gst  # noqa: E402

Gst.init(None)
text = " ".join(sys.argv[2:]).replace("(memory:NVMM)", "").replace("nvvidconv", "videoconvert")
text = re.sub(r"nvv4l2h264enc .*?idrinterval=", "x264enc tune=zerolatency pass=quant key-int-max=", text)
pipeline = Gst.parse_launch(text)
pipeline.set_state(Gst.State.PLAYING)
pipeline.get_bus().timed_pop_filtered(Gst.CLOCK_TIME_NONE, Gst.MessageType.EOS | Gst.MessageType.ERROR)
