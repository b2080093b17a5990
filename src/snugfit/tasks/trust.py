"""What the user allows code that they did not write to do."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snugfit.errors import InputError

if TYPE_CHECKING:
    from snugfit.recipe import Recipe

SandboxChoice = str  # auto, none, or harbor:BACK_END


@dataclass(frozen=True)
class Trust:
    """The user's choices of `sandbox` and `trust_remote_code`. By default, nothing runs without isolation."""

    sandbox: SandboxChoice = "auto"
    remote_code: bool = False  # whether a function that a task names in `check` runs in snugfit's own process

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|none|harbor:\S+", str(self.sandbox)):
            raise InputError(
                f'`sandbox` is {self.sandbox!r}. Give "auto", or "none" to run code without isolation, or a back end '
                'for Harbor\'s tasks, as in "harbor:modal".'
            )

    @property
    def harbor_back_end(self) -> str:
        """The name or the import path of the back end in which Harbor's tasks run."""
        return self.sandbox.partition(":")[2] or "docker"

    @staticmethod
    def of(recipe: "Recipe") -> "Trust":
        return Trust(recipe.sandbox, recipe.trust_remote_code)


NO_TRUST = Trust()
