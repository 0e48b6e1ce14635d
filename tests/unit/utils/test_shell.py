"""Quoting the arguments of a printed command."""

import sys

import pytest

from yolo_postopt.utils.shell import quote_argument


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C:\\runs\\a.yaml", "C:\\runs\\a.yaml"),
        ("my data\\", '"my data\\\\"'),
        ("R&D", '"R&D"'),
        ("%A%", '""^%"A"^%""'),
    ],
)
def test_quote_argument_escapes_for_cmd_on_windows(text, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quote_argument(text) == expected
