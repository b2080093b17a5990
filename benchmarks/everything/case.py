"""A case describes one job three times: as a command, as a Python call, and as its peer does it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

RECIPE = "recipe.yaml"
PRECISION_VARIABLE = "BENCHMARK_PEER_PRECISION"  # This tells a peer which precision to run in.


class Call:
    """A function, named as `module:function`, with its arguments. Only the process that runs it imports it."""

    def __init__(self, function: str, *arguments: Any, **options: Any) -> None:
        self.function, self.arguments, self.options = function, arguments, options


@dataclass(frozen=True)
class Peer:
    name: str
    imports: str  # This statement imports the libraries that the peer cannot do without.
    work: Call


@dataclass(frozen=True)
class Case:
    """Each side of a case runs in an empty folder, so the paths that it writes to are relative."""

    input: str  # The table shows this description.
    words: Sequence[object]
    peer: Peer
    python: Call | None = None  # Without a public function, the command is called inside the process.
    recipe: dict[str, Any] = field(default_factory=dict)  # This is written to `RECIPE` in that folder.
    setup: Call | None = None  # This runs first, and is not timed.
    keeps_tokens: bool = False  # Whether the tokens that `setup` has cached are left for the timed runs.
