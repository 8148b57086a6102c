"""Removes from a text what would name a person, a machine or a secret."""

import contextlib
import getpass
import os
import platform
import re
import sys

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8  # A shorter value is a setting, such as "false".
_URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+")
_PATH = re.compile(r"(?<![\w.~/])~?/[^\s'\":,;()]+")
_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/", "/dev/", "/proc/", "/sys/")
# An account or a host of such a name identifies no one, and the report needs the word.
_COMMON_WORDS = {"root", "treadle", "ascend", "npu", "cuda", "nvidia", "cpu", "torch", "python"}


def _shortened(match: re.Match[str]) -> str:
    path = match[0].rstrip("/")
    if path.startswith(_SYSTEM_FOLDERS) or path.count("/") < 2:
        return path
    _, installed, inner = path.rpartition("-packages/")
    return f".../{inner if installed else path.rpartition('/')[2]}"


def _names() -> dict[str, str]:
    host = platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    if user := os.environ.get("SUDO_USER"):
        names[user] = "<user>"
    return {name: mask for name, mask in names.items() if name[1:] and name not in _COMMON_WORDS}


def scrub(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = _URL.sub("<url>", text)
    # These may hold spaces, at which the pattern of a path would stop.
    for folder in sorted({os.path.expanduser("~"), sys.prefix}, key=len, reverse=True):
        if folder != "/" and not f"{folder}/".startswith(_SYSTEM_FOLDERS):
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w-])", "~", text)
    text = _PATH.sub(_shortened, text)
    for name, mask in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mask, text)
    return text
