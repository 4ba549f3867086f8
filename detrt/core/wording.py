"""Messages are written with the command line's flags. For a Python caller or a TOML file, they are reworded here."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from detrt.core.errors import DetrtError
from detrt.core.options import Declared, Options, declared

_VERBS = "export|calibrate|tune|build|run|eval|bench|inspect|finetune|distill|doctor"
_COMMAND = rf"\bdetrt (?:-v )?(?:{_VERBS})\b.*?(?=[.,] |\.?$)"
_FLAG = r"(?<![\w/-])(?P<flag>--[a-z][a-z0-9-]*|-o)(?![\w-])(?: (?P<value>[^\s,;:]*[^\s,;:.]))?"
_COMMAND_OR_FLAG = re.compile(f"{_COMMAND}|{_FLAG}", re.MULTILINE)

_keeps_flags = False


def keep_flags() -> None:
    """For a process whose messages are read on a command line, or reworded by its parent."""
    global _keeps_flags
    _keeps_flags = True


def _by_flag(group: type[Options]) -> dict[str, Declared]:
    """The options of `group` and of every class that is derived from it."""
    found: dict[str, Declared] = {}
    for derived in group.__subclasses__():
        found |= _by_flag(derived)
    return found | {flag: each for each in declared(group).values() for flag in each.flags}


def _as_keyword(each: Declared, next_word: str | None) -> str:
    """`next_word` followed the flag in the message. It may be the flag's value."""
    if next_word is None:
        return each.name
    is_choice = "|" in each.option.metavar and next_word in each.option.metavar.split("|")
    if is_choice and not next_word.isdecimal():
        return f'{each.name}="{next_word}"'
    if re.fullmatch(r"[A-Z]{2,}|[\d.]+", next_word):
        return f"{each.name}={next_word}"
    if re.fullmatch(r"\S+\.json", next_word):
        return f'{each.name}="{next_word}"'
    return f"{each.name} {next_word}"


def in_keywords(text: str, group: type[Options]) -> str:
    """`text` with keywords in place of flags. Those of `group` come first. Whole commands stay as they are."""
    if not _COMMAND_OR_FLAG.search(text):
        return text
    options = _by_flag(Options) | {flag: each for each in declared(group).values() for flag in each.flags}

    def reword(match: re.Match[str]) -> str:
        flag = match["flag"]
        next_word = match["value"]
        if flag is None:  # a whole command
            return match[0]
        rest = f" {in_keywords(next_word, group)}" if next_word else ""
        if flag in options and options[flag].option.metavar:
            takes_no_value = next_word is not None and next_word.startswith("-")
            return options[flag].name + rest if takes_no_value else _as_keyword(options[flag], next_word)
        if flag in options and next_word == "is":  # its value follows
            return options[flag].name + rest
        if flag in options:
            return f"{options[flag].name}=True{rest}"
        if switch := options.get(flag.replace("--no-", "--", 1)):
            return f"{switch.name}=False{rest}"
        return match[0]

    return _COMMAND_OR_FLAG.sub(reword, text)


@contextmanager
def naming_keywords(group: type[Options]) -> Iterator[None]:
    """Rewords a DetrtError that leaves the block, except on the command line."""
    try:
        yield
    except DetrtError as error:
        if not _keeps_flags:
            error.args = tuple(in_keywords(part, group) if isinstance(part, str) else part for part in error.args)
        raise


class _WarningRewording(logging.Handler):
    """Rewords each warning before the caller's handlers get it. A logger's filter would not see its children's."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not _keeps_flags and _COMMAND_OR_FLAG.search(message):
            record.msg = in_keywords(message, Options)
            record.args = ()
        if logging.lastResort and self._is_alone(logging.getLogger(record.name)):  # Python prints only with no handler
            logging.lastResort.handle(record)

    def _is_alone(self, logger: logging.Logger) -> bool:
        if any(handler is not self for handler in logger.handlers):
            return False
        return self._is_alone(logger.parent) if logger.parent and logger.propagate else True


logging.getLogger("detrt").handlers.insert(0, _WarningRewording(logging.WARNING))
