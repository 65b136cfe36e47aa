"""Makes the text of an error or a log safe to publish."""

import getpass
import os
import re
import socket
from contextlib import suppress


LONGEST_LINE = 240
URL = re.compile(r"\w+://\S+")
# From the root, a drive, a home or a parent folder. In quotes a path may have spaces.
PATH_START = r"(?:~\w*|\.\.?|[A-Za-z]:)?[/\\]+"
QUOTED_PATH = re.compile(rf"(?<=['\"`]){PATH_START}[^'\"`\n]+(?=['\"`])")
PATH = re.compile(rf"(?<![\w.>/\\]){PATH_START}[\w.@-][^\s'\"`:,)]*")


def scrubbed(text: str) -> str:
    """Without addresses, absolute paths, and the names of this machine and its user."""
    text = URL.sub("<url>", text)
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "/home")  # which may have spaces
    text = PATH.sub("<path>", QUOTED_PATH.sub("<path>", text))
    for name in _names():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def first_line(text: str) -> str:
    """Scrubbed, and short enough for a table."""
    return scrubbed(text.strip().partition("\n")[0])[:LONGEST_LINE].rstrip(". ")


def _names() -> list[str]:
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return [name for name in names if name]
