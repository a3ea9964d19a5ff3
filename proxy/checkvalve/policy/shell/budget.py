"""Bounds the work for one script. A short one could otherwise take any time and memory."""

import time

from tree_sitter import Language, Node, Parser

_LONGEST = 256 * 1024
_MOST_TEXT = 16 * _LONGEST  # variables, braces and wrappers repeat text
# The parser recovers from an error after a pipeline in time and memory that are quadratic in the
# pipeline's length, and cannot be stopped meanwhile.
_MOST_PIPES = 2000
_SECONDS = 1.0  # of CPU time; an ordinary script of the largest size takes a fraction of it
_PIECE = 1024


class TooMuch(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self._text = _MOST_TEXT
        self._deadline = time.thread_time() + _SECONDS

    def spend(self, words: list[str]) -> list[str]:
        self._text -= sum(len(word) + 8 for word in words)
        if self._text < 0:
            raise TooMuch
        return words

    def parse(self, language: Language, text: str) -> Node:
        if len(text) > _LONGEST or text.count("|") > _MOST_PIPES:
            raise TooMuch
        source = self.spend([text])[0].encode(errors="replace") + b"\n"
        if len(source) > _PIECE:  # a trial, whose input ends when the time is up
            Parser(language).parse(lambda at, _: b"" if self._is_late else source[at : at + _PIECE])
        if self._is_late:
            raise TooMuch
        return Parser(language).parse(source).root_node

    @property
    def _is_late(self) -> bool:
        return time.thread_time() > self._deadline
