"""Takes the secrets out of addresses, wherever in a text they stand. Every error and message passes through here."""

import os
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
_GROUPED_KEY = re.compile(r"[a-z\d]{4}(-[a-z\d]{4}){3,}", re.IGNORECASE)  # as YouTube gives them
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


_logins_seen: set[str] = set()


def remember_login(argument: str) -> None:
    """Notes the login of a URL that stands alone. In a sentence, a password such as "2024 summer" looks like a port."""
    if login := re.match(rf"\s*{_SCHEME}{_NOT_AN_EXAMPLE}([^\s:/]*:[^/]* [^/]*@)", argument):
        _logins_seen.add(login[1])


def masked(text: str) -> str:
    """`text` without the login, the query and the keys in the path of any URL, and without a pipeline's passwords."""
    for seen in list(_logins_seen):
        text = text.replace(seen, f"{MASK}@")
    for login in _LOGINS:
        text = login.sub(lambda match: match[0] if _is_in_a_path(match) else f"{match[1]}{MASK}@", text)
    text = _CUT_LOGIN.sub(rf"\1{MASK}", text)
    text = _URL.sub(lambda url: url["host"] + masked_path(url["path"]) + (f"?{MASK}" if url["query"] else ""), text)
    return SETTING.sub(lambda setting: setting[0] if _is_in_a_path(setting) else _without_value(setting), text)


def _is_in_a_path(match: re.Match[str]) -> bool:
    """Whether the word around it names a file that exists, such as author=bob/1.jpg."""
    text = match.string
    before = re.split(r"[\s'\"]", text[: match.start()])[-1]
    after = re.split(r"[\s'\"]", text[match.end() :])[0]
    word = before + match[0] + after
    return "://" not in word and os.path.exists(word.rstrip(".,:;"))  # noqa: PTH110 (Path's raises on a long word)


def masked_path(path: str) -> str:
    """A URL's path without its keys, and without settings such as password=..."""
    keys = keys_in(path)
    path = _PATH_PART.sub(lambda part: MASK if part[0] in keys else part[0], path)
    return SETTING.sub(_without_value, path)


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
    is_jumble = letters >= 16 and letters / len(words) < 2.7
    return is_jumble or bool(_UUID.search(part) or _GROUPED_KEY.fullmatch(part))


def _without_value(setting: re.Match[str]) -> str:
    return setting[0].removesuffix(setting[1]) + MASK
