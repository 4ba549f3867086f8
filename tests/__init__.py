import os

# transformers fetches files for the tests and benchmarks, so it needs the limit that detrt/export/hub.py sets.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 24 * 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(24 * 3600)
