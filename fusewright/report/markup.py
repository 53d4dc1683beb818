"""Builds HTML in which every string is text, unless it was built here."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

from fusewright.report.rows import printable


class Markup(str):
    pass


Content: TypeAlias = str | Iterable["Content"] | None


def tag(name: str, *content: Content, **attributes: str | float | None) -> Markup:
    """`tag("p.note", ...)` is a `p` of the class `note`. An attribute that is None is left out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    listed = "".join(f' {key}="{_escaped(str(value))}"' for key, value in given.items() if value is not None)
    return Markup(f"<{name}{listed}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(_escaped(content))
    return Markup("".join(map(joined, content or ())))


def _escaped(text: str) -> str:
    """In ASCII, so that the page reads the same in whatever encoding it is saved."""
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
