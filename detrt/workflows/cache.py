from detrt.cache import cached as cached


def code_version(*parts: str) -> str:
    return ""
