"""The three outcomes of a requirement, which `tune`, `check`, the report and the exit status share."""

from collections.abc import Iterable
from enum import StrEnum


class Outcome(StrEnum):
    """Whether the evidence proves a requirement, contradicts it, or is too little for either.

    The members are in ascending order of severity.
    """

    MET = "met"
    UNDECIDED = "undecided"
    NOT_MET = "not_met"

    @classmethod
    def combine(cls, outcomes: Iterable["Outcome"]) -> "Outcome":
        """Return the most severe of `outcomes`, or `MET` if there are none."""
        return max(outcomes, key=list(cls).index, default=cls.MET)

    @property
    def exit_status(self) -> int:
        """The status of a command with this outcome. 2 is reserved for invalid input."""
        return {Outcome.MET: 0, Outcome.NOT_MET: 1, Outcome.UNDECIDED: 3}[self]

    @property
    def display_name(self) -> str:
        return {Outcome.MET: "met", Outcome.NOT_MET: "NOT MET", Outcome.UNDECIDED: "TOO LITTLE EVIDENCE"}[self]
