"""Defines a stage's curriculum, which says which examples it draws from in each phase of its training."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from schemas.config.fields import KeyProblem, Natural, NonNegative, Section


class Bounds(Section):
    """The values of a column that a phase accepts. `min` and `max` are both included."""

    min: float | None = None
    max: float | None = None
    one_of: Annotated[list[bool | int | float | str], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None and self.one_of is None:
            raise ValueError("sets no bound. Give `min`, `max` or `one_of`.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem("min", f"is above max ({self.max:g}). Swap them.")
        return self

    def admit(self, value: Any) -> bool:
        """Returns whether the value is within the bounds. A table may hold its numbers and booleans as text."""
        number = as_number(value)
        if self.one_of is not None and not any(_is_same(choice, value, number) for choice in self.one_of):
            return False
        return (self.min is None or number >= self.min) and (self.max is None or number <= self.max)


def as_number(value: Any) -> float:
    """Returns the value as a float, or NaN, which no bound admits, if it is not a number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_same(choice: bool | float | str, value: Any, number: float) -> bool:
    if isinstance(choice, str):
        return value is not None and choice == str(value)
    return choice == number or (isinstance(choice, bool) and str(choice).lower() == str(value).lower())


class Phase(Section):
    """A part of training that draws only from the examples that match `where`."""

    from_step: Natural | None = None
    from_epoch: NonNegative | None = None
    where: dict[str, Bounds] = {}
    """The bounds for each column. Without any, the phase draws from all examples."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_step is not None and self.from_epoch is not None:
            raise KeyProblem("from_epoch", "cannot be combined with `from_step`. Remove one of them.")
        return self

    def first_position(self, batch_size: int, examples: int) -> int:
        if self.from_epoch:
            return math.ceil(Fraction(str(self.from_epoch)) * examples)
        return (self.from_step or 0) * batch_size


def _in_order(phases: list[Phase]) -> list[Phase]:
    if any(phase.from_step for phase in phases) and any(phase.from_epoch for phase in phases):
        raise ValueError("counts in both steps and epochs. Give every phase `from_step`, or every one `from_epoch`.")
    starts = [phase.from_step or phase.from_epoch or 0 for phase in phases]
    if any(later <= earlier for earlier, later in itertools.pairwise(starts)):
        raise ValueError(f"its phases begin at {starts}. Give each a later `from_step` or `from_epoch` than the last.")
    return phases


Curriculum = Annotated[list[Phase], AfterValidator(_in_order)]


def phase_at(phases: Sequence[Phase], step: int, cursor: int, examples: int) -> int | None:
    """Returns the phase of the step after `step`, which begins at `cursor`, or None before the first phase."""
    begun = [
        number
        for number, phase in enumerate(phases)
        if (cursor >= phase.first_position(0, examples) if phase.from_epoch else step >= (phase.from_step or 0))
    ]
    return begun[-1] if begun else None
