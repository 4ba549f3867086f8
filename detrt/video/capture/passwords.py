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
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
_SHORT_SECRET = 3  # letters; such a one is masked only as a whole word, or it would mangle the text


def hidden(text: str, address: str) -> str:
    """`text` without the secrets of `address`, a URL or a pipeline, whether escaped or not."""
    found = [secret.strip("\"'") for pattern in (_LOGIN, _BARE_LOGIN, SETTING) for secret in pattern.findall(address)]
    found += [key for path in _PATH.findall(address) for key in keys_in(path)]
    spellings = {spelling for secret in found for spelling in (secret, unquote(secret), *secret.split()) if spelling}
    for spelling in sorted(spellings, key=len, reverse=True):
        pattern = re.escape(spelling)
        if len(spelling) <= _SHORT_SECRET:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, MASK, text)
    return text


def has_secret(address: str) -> bool:
    return hidden(address, address) != address


def split_url(url: str) -> tuple[str, str]:
    """A name that is safe to show, with no login, query or key; and the URL with its login escaped."""
    parts = _URL.fullmatch(url)
    assert parts
    host, slash, path = parts["place"].partition("/")
    if not _HOST_AND_PORT.fullmatch(host):  # the message does not quote it, since it may be a password
        raise DetrtError("A URL's port is not a number. Write rtsp://user:password@host:554/path, with the @.")
    scheme = parts["scheme"].lower()
    login = f"{_escaped(parts['login'])}@" if parts["login"] else ""
    shown = f"{scheme}://{host}{masked_path(slash + path)}"
    address = f"{scheme}://{login}{parts['place']}{parts['query']}"
    return shown, address


def _escaped(login: str) -> str:
    """The same, whether `login` was escaped already or not."""
    plain = unquote(login, errors="surrogateescape")
    return quote(plain, safe=":", errors="surrogateescape")
