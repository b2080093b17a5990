"""What the user allows code that they did not write to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from snugfit.errors import InputError

if TYPE_CHECKING:
    from snugfit.recipe import Recipe

SandboxChoice = Literal["auto", "none"]


@dataclass(frozen=True)
class Trust:
    """The user's choices of `sandbox` and `trust_remote_code`. By default, nothing runs without isolation."""

    sandbox: SandboxChoice = "auto"
    remote_code: bool = False  # whether a function that a task names in `check` runs in snugfit's own process

    def __post_init__(self) -> None:
        if self.sandbox not in ("auto", "none"):
            raise InputError(f'`sandbox` is {self.sandbox!r}. Give "auto", or "none" to run code without isolation.')

    @staticmethod
    def of(recipe: "Recipe") -> "Trust":
        return Trust(recipe.sandbox, recipe.trust_remote_code)


NO_TRUST = Trust()
