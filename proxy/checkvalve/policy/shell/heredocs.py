"""Takes the here-documents out of a script that the grammar cannot read with them.

It fails on much that may follow one on its line, as in `python - <<EOF 2>&1 | tail`.
"""

import re
from typing import NamedTuple

_OPENING = re.compile(r"""(?<!<)<<(-?)[ \t]*(?:(['"])(\w+)\2|(\w+))(?![^\s;&|<>)])""")


class Document(NamedTuple):
    text: str
    expanded: str  # a script with the `$(…)` that the shell runs inside it, if it has any


def lifted(script: str) -> tuple[str, dict[str, Document]]:
    """The script with `<NAME` for each document, and the documents by name.

    This knows nothing of quotes, so the caller must see that each name parses as a redirection.
    """
    lines, kept = iter(script.split("\n")), []
    documents: dict[str, Document] = {}
    for line in lines:
        at = 0
        for opening in _OPENING.finditer(line):
            if line.endswith("\\"):  # the next line is still the command's
                return script, {}
            end, body = opening[3] or opening[4], ""
            for inside in lines:
                if (inside.lstrip("\t") if opening[1] else inside) == end:
                    break
                body += inside + "\n"
            else:
                return script, {}
            runs = not opening[2] and ("$(" in body or "`" in body)
            name = f"here-document-{len(documents)}"
            documents[name] = Document(body, f": <<{end}\n{body}{end}" if runs else "")
            kept += [line[at : opening.start()], f"<{name}"]
            at = opening.end()
        kept += [line[at:], "\n"]
    return "".join(kept), documents
