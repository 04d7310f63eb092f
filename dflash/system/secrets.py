"""Keeping the secrets in flags and URLs out of every file that is written.

A setting keeps `${DFLASH_SECRET_1}` where the secret stood, and the secret moves into the
environment. Stages inherit that, and put it back only into the command that they run.
"""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

PREFIX = "DFLASH_SECRET_"
PLACEHOLDER = re.compile(rf"\$\{{({PREFIX}\d+)\}}")
NAME = r"(?:(?:api|access|secret)[-_]?key|secret|password|credentials?|token|authorization)"
SECRET_NAME = re.compile(rf"(?i).*{NAME}|-hft|{PREFIX}\d+")  # of a flag or a variable
# In each of these, the first group leads up to a secret and the second is the secret.
IN_URL = [r"(://)([^\s/\"']+)(?=@)", r"(://[^\s?\"']+\?)([^\s\"']+)"]
IN_WORD = [
    *IN_URL,
    rf"(?i)({NAME}=)(\S+)",
    rf"(?i)({NAME}[\"']\s*:\s*[\"'])([^\"']+)",
    r"(?i)(bearer )([^\s\"']+)",
]
COMMAND_KEY = re.compile(r"engines\..*\.(command|args)|topology\.node_command")
NAME_KEY = re.compile(r"(engines\..*|target|drafter)\.(model|adapter|init)")
SHORTEST = 6  # characters; to blank out a shorter value everywhere would garble a log


def hide(settings: Any, key: str = "") -> Any:
    """The settings with a placeholder for each secret. `key` is their dotted key."""
    if isinstance(settings, Mapping):
        return {name: hide(one, f"{key}.{name}".lstrip(".")) for name, one in settings.items()}
    if isinstance(settings, list) and key.startswith("sweep."):
        return [hide(value, key.removeprefix("sweep.")) for value in settings]
    if isinstance(settings, list) and COMMAND_KEY.fullmatch(key):
        return list(_hide_words(map(str, settings)))
    if isinstance(settings, str) and COMMAND_KEY.fullmatch(key):
        with suppress(ValueError):  # an open quote, which validation names
            words = shlex.split(settings)
            return settings if hide(words, key) == words else shlex.join(hide(words, key))
    if isinstance(settings, str) and NAME_KEY.fullmatch(key):
        return _replace(IN_URL, settings, _placeholder)
    return settings


def reveal(word: str) -> str:
    """A word of a command, with its secrets put back."""
    return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], ""), word)


def shell_line(command: Iterable[str]) -> str:
    """A command to print, in which a shell takes each secret from the environment."""
    return PLACEHOLDER.sub("'\"\\g<0>\"'", shlex.join(command))


def redact(text: str) -> str:
    """Text for a log, without the environment's secrets or those of any URL."""
    for name, value in list(os.environ.items()):
        if len(value) >= SHORTEST and SECRET_NAME.fullmatch(name):
            text = text.replace(value, f"${{{name}}}")
    return _replace(IN_URL, text, lambda _: "…")


def _hide_words(words: Iterable[str]) -> Iterator[str]:
    flag, previous = "", ""
    for word in words:
        # A flag may take several values, and its first may begin with a dash.
        if flag and not word.startswith("--" if previous == flag else "-"):
            yield _placeholder(word)
        else:
            is_flag = word.startswith("-") and "=" not in word and SECRET_NAME.fullmatch(word)
            flag = word if is_flag else ""
            yield _replace(IN_WORD, word, _placeholder)
        previous = word


def _replace(patterns: list[str], text: str, stand_in: Callable[[str], str]) -> str:
    for pattern in patterns:
        text = re.sub(pattern, lambda found: found[1] + stand_in(found[2]), text)
    return text


def _placeholder(secret: str) -> str:
    if PLACEHOLDER.fullmatch(secret):
        return secret
    secret, names = reveal(secret), (f"{PREFIX}{number}" for number in itertools.count(1))
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    return f"${{{name}}}"
