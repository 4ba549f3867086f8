"""Keeps the passwords in a camera's address out of everything that is shown."""

import re
from urllib.parse import quote, unquote

from detrt.core.errors import DetrtError
from detrt.core.masking import MASK, SETTING, keys_in, masked_path

# People paste passwords unescaped, so one may hold any character: it lasts until the last @ that is
# not in a setting of the query.
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<login>(?:(?!/[^@?]*\?\w+=).)*)@)?(?P<place>[^?#]*)(?P<query>.*)", re.DOTALL
)
_LOGIN = re.compile(r":/*[^:/\s]*:(.+?)@(?=[^@\s]*(?:\s|$))")
_BARE_LOGIN = re.compile(r":(?!//)(\S+)@")  # the scheme was left out
_PATH = re.compile(r"://[^/\s]*(/[^\s?]*)")


def hidden(text: str, address: str) -> str:
    """`text` without the secrets of `address`, a URL or a pipeline, whether escaped or not."""
    found = [secret.strip("\"'") for pattern in (_LOGIN, _BARE_LOGIN, SETTING) for secret in pattern.findall(address)]
    found += [key for path in _PATH.findall(address) for key in keys_in(path)]
    forms = {form for secret in found for form in (secret, unquote(secret), *secret.split()) if form}
    for form in sorted(forms, key=len, reverse=True):  # a short one only as a word, or it would mangle the text
        text = re.sub(re.escape(form) if len(form) > 3 else rf"(?<!\w){re.escape(form)}(?!\w)", MASK, text)
    return text


def split_url(url: str) -> tuple[str, str]:
    """A name that is safe to show, with no login, query or key; and the URL with its login escaped."""
    parts = _URL.fullmatch(url)
    assert parts
    if not re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", parts["place"].partition("/")[0]):  # not echoed
        raise DetrtError("A URL's port is not a number. Write rtsp://user:password@host:554/path, with the @.")
    scheme, login = parts["scheme"].lower(), parts["login"]
    escaped = quote(unquote(login, errors="surrogateescape"), safe=":", errors="surrogateescape") + "@" if login else ""
    host, slash, path = parts["place"].partition("/")
    place = host + masked_path(slash + path)
    return f"{scheme}://{place}", f"{scheme}://{escaped}{parts['place']}{parts['query']}"
