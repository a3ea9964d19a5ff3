"""The words in names and paths: what they say of an operation, and how a policy spells them."""

import re
import unicodedata
from collections.abc import Container
from functools import lru_cache

from checkvalve.policy.routes import PARAMETER

# Hardly ever nouns, so they count anywhere in a path, and also in that of a GET.
ERASING_WORDS = ("delete", "remove", "destroy", "purge", "wipe", "erase", "drop", "truncate")
PAYING_WORDS = frozenset({"transfer", "refund", "pay", "payout", "withdraw"})
DESTRUCTIVE_WORDS = frozenset(
    {*ERASING_WORDS, *PAYING_WORDS, "clear", "prune", "trash", "rm", "rmdir", "del", "unlink"}
    | {"revoke", "cancel", "terminate", "kill", "reset", "disable", "deactivate", "suspend", "ban"}
    | {"archive", "merge", "force", "overwrite", "void", "shutdown", "uninstall", "flush"}
    | {"discard", "revert", "rollback", "deletion", "removal", "cancellation", "termination"}
    | {"exec", "execute", "eval", "shell", "bash", "sql", "command"}  # these can do anything
)
_CEL_WORDS = frozenset(
    {"as", "break", "const", "continue", "else", "false", "for", "function", "if", "import", "in"}
    | {"let", "loop", "namespace", "null", "package", "return", "true", "var", "void", "while"}
)


def words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return [w.lower() for w in re.findall(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z0-9]+", plain)]


@lru_cache(maxsize=16384)
def snake(text: str) -> str:
    return "_".join(words(text))


def path_shape(path: str) -> str:
    """The same for two spellings of one path, and for /desks/{id}.json and /desks/{name}."""
    return PARAMETER.sub("{}", path).rstrip("/").lower().removesuffix(".json")


def identifier(text: str, fallback: str) -> str:
    name = snake(text)[:80] or fallback
    return f"{fallback}_{name}" if name[0].isdigit() else name


def unused(name: str, taken: Container[str]) -> str:
    number, free = 1, name
    while free in taken:
        number += 1
        free = f"{name}_{number}"
    return free


def singular(word: str) -> str:
    return re.sub(
        r"(?<=[^aeiou])ies$", "y", re.sub(r"(?<=ch|sh|ss|.x)es$|(?<![sui])(?<!ie)s$", "", word)
    )


def is_plural(word: str) -> bool:
    return singular(word) != word


def sounds_destructive(*texts: str, among: Container[str] = DESTRUCTIVE_WORDS) -> bool:
    return any(word in among for text in texts for word in words(text))


def erases(path: str, *names: str) -> bool:
    """A segment or a name starts with a verb such as delete."""
    starts = [words(text)[:1] for text in (*PARAMETER.sub("", path).split("/"), *names)]
    return any(word in ERASING_WORDS for start in starts for word in start)


def is_destructive(
    method: str, path: str, name: str = "", among: Container[str] = DESTRUCTIVE_WORDS
) -> bool:
    *above, last = PARAMETER.sub("", path.rstrip("/")).split("/")
    return (
        method == "DELETE"
        or sounds_destructive(name, last, singular(last), among=among)
        or sounds_destructive(*above, among=ERASING_WORDS)
        or any(segment.lower() in among for segment in above)
    )


def last_parameter(path: str) -> str:
    found = PARAMETER.fullmatch(path.rstrip("/").rpartition("/")[2])
    return found[1] if found else ""


def is_plain_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,60}", name))


def selector(root: str, name: str) -> str:
    """CEL for a field that has a plain name."""
    return f"{root}['{name}']" if name in _CEL_WORDS else f"{root}.{name}"


def is_cel_word(name: str) -> bool:
    return name in _CEL_WORDS
