"""The results as a Markdown table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

HEADER = """| Ratio | Case | Through | Input | snugfit, s | Peer, s | Peer or floor |
|--:|---|---|---|--:|--:|---|"""


@dataclass(frozen=True)
class Result:
    """One row of the table. The seconds of a side that failed are None."""

    case: str
    way: str
    input: str
    seconds: float | None
    peer: str
    peer_seconds: float | None

    @property
    def ratio(self) -> float | None:
        """snugfit's time divided by the peer's, so that less is better."""
        return self.seconds / self.peer_seconds if self.seconds and self.peer_seconds else None

    def row(self) -> str:
        times = (
            "failed" if seconds is None else f"{seconds:.{2 if seconds > 1 else 4}f}"
            for seconds in (self.seconds, self.peer_seconds)
        )
        cells = (f"{self.ratio:.2f}" if self.ratio else "", self.case, self.way, self.input, *times, self.peer)
        return f"| {' | '.join(cells)} |"


def table(results: Iterable[Result]) -> str:
    """Returns the table with any failures first, and then the ratios from worst to best."""
    ordered = sorted(results, key=lambda result: result.ratio or math.inf, reverse=True)
    return "\n".join([HEADER, *(result.row() for result in ordered)])
