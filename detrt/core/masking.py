"""Takes the secrets out of addresses, wherever in a text they stand. Every error and message passes through here."""

import re

MASK = "***"

# A Path turns "://" into ":/", and people leave out the colon. A file or a repository to install from is no camera.
_SCHEME = r"(?<![\w+])(?!file:)[A-Za-z][A-Za-z\d]+(?::/+|//)"
_PORT = r"\d*(?:[/?][^\s@]*)?[^\w\s@]*(?:\s|$)"
_NOT_AN_EXAMPLE = r"(?!user:password@)"

# People paste passwords unescaped, so one may hold any character, spaces too. It lasts until the last @.
_LOGINS = (
    re.compile(rf"({_SCHEME}){_NOT_AN_EXAMPLE}[^\s:/\[]*:(?!{_PORT})(?:(?!\w(?::/+|//)[^\s:/]*:).)*@(?=[\w\[])"),
    re.compile(rf"({_SCHEME}){_NOT_AN_EXAMPLE}[^\s/]+@"),
    re.compile(r"((?<![\w.@+%-])(?<!:/)(?<!//))[\w.@+%-]+:(?!/)\S+@(?=[\w\[])"),  # the scheme was left out
)
_CUT_LOGIN = re.compile(rf"({_SCHEME}){_NOT_AN_EXAMPLE}[^\s:/\[]*:(?!{_PORT})\S+")  # no port, so a password
_URL = re.compile(rf"(?P<host>{_SCHEME}[^\s/?]*)(?P<path>[^\s?]*)(?P<query>\?(?!token=\$DETRT_TOKEN)\S*[^\s.,:)'\"])?")
SETTING = re.compile(
    r"""(?:pass\w*|pwd?|token|key|secret|auth\w*)\s*=\s*(?!\$\(|\$DETRT_)("[^"]*"|'[^']*'|[^&\s]+)""", re.IGNORECASE
)

_PATH_PART = re.compile(r"[\w%+~-]+")
_NAMES_A_SECRET = re.compile(r"secret|token|passw|api.?key|stream.?key|^(key|auth)$", re.IGNORECASE)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


def masked(text: str) -> str:
    """`text` without the login, the query and the keys in the path of any URL, and without a pipeline's passwords."""
    for login in _LOGINS:
        text = login.sub(rf"\1{MASK}@", text)
    text = _CUT_LOGIN.sub(rf"\1{MASK}", text)
    text = _URL.sub(lambda url: url["host"] + masked_path(url["path"]) + (f"?{MASK}" if url["query"] else ""), text)
    return _without_settings(text)


def masked_path(path: str) -> str:
    """A URL's path without its keys, and without settings such as password=..."""
    keys = keys_in(path)
    return _without_settings(_PATH_PART.sub(lambda part: MASK if part[0] in keys else part[0], path))


def keys_in(path: str) -> set[str]:
    """The parts of a URL's path that may grant access, as they do on UniFi's, Nest's and Shinobi's streams."""
    keys = set()
    announced = False  # as in /token/abc
    for part in _PATH_PART.finditer(path):
        is_setting = path[part.end() :].startswith("=")
        names_a_secret = bool(_NAMES_A_SECRET.search(part[0])) and not is_setting
        if announced or names_a_secret or (_looks_random(part[0]) and not is_setting):
            keys.add(part[0])
        announced = names_a_secret and path[part.end() :].startswith("/")
    return keys


def _looks_random(part: str) -> bool:
    """Names such as h264Preview_01_main are short runs of a few words. A key is long, or changes its case often."""
    for run in re.findall(r"[A-Za-z\d]+", part):
        if len(run) >= 16 or (len(run) >= 10 and len(_WORD.findall(run)) >= 4):
            return True
    words = _WORD.findall(part)
    letters = sum(map(len, words))
    return bool(_UUID.search(part)) or (letters >= 16 and letters / len(words) < 2.7)


def _without_settings(text: str) -> str:
    return SETTING.sub(lambda setting: setting[0].removesuffix(setting[1]) + MASK, text)
