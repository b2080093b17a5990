"""Play many episodes at once, each in a thread of its own, so that sampling goes on while commands run.

A server takes each turn whenever it is asked. A local model samples the turns of all episodes as one batch. What is in
that batch changes the rounding of its sums, so it must not depend on which command happens to finish first, or a
resumed run would differ. Episodes therefore rejoin it together, whenever half of them are away. Once a command turns
out to be slow, waiting for it would cost too much, and each episode rejoins as soon as it can.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from snugfit.sampling.episodes import Episode, Speaker
from snugfit.sampling.sampler import Generation, Request, SamplingSettings
from snugfit.sampling.speakers import SampleTurn

if TYPE_CHECKING:
    from snugfit.sampling.local import LocalSampler

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_END = 1


class _AbandonedError(Exception):
    """The job has ended, so this episode gets no more turns."""


@dataclass(frozen=True)
class Cast:
    """An episode, and a function that makes its speaker. A speaker that works on token ids uses the `SampleTurn`."""

    episode: Episode
    speaker: Callable[[SampleTurn], Speaker]


class Stage:
    """Plays the episodes of `casts` with a server's `sampler`, as many at once as its `concurrency`.

    `while_waiting` is called whenever nothing else happens, and may raise an exception to abandon them all.
    """

    def __init__(
        self, sampler: Any, settings: SamplingSettings, casts: Sequence[Cast], while_waiting: Callable[[], None]
    ) -> None:
        self._sampler, self._settings, self._casts, self._while_waiting = sampler, settings, casts, while_waiting
        self._unbegun = deque(range(len(casts)))
        self._seated: set[int] = set()  # the episodes that may take another turn
        self._threads: dict[int, threading.Thread] = {}  # the episodes that have begun, and have not been yielded
        self._ended: deque[int] = deque()
        self._failures: list[BaseException] = []
        self._changed = threading.Condition()
        self._is_over = False
        self.waited = 0.0  # the seconds in which nothing was sampled, where that is known

    def play(self) -> Generator[int, None, None]:
        """Yield the index of each episode as it ends."""
        try:
            # After a failure, the episodes that are under way are still finished, since they have been paid for.
            while self._threads or (self._unbegun and not self._failures):
                yield from self._advance()
            if self._failures:
                raise self._failures[0]
        finally:
            self._abandon()

    def _advance(self) -> Iterator[int]:
        with self._changed:
            self._seat(self._sampler.concurrency)
            if not self._ended:
                self._wait()
        yield from self._take_ended()

    def _sample(self, index: int, ids: list[int], seed: int, limit: int) -> Generation:
        if self._is_over:
            raise _AbandonedError
        return dict(self._sampler.as_finished([ids], self._settings, [seed], [limit]))[0]

    def _seat(self, seats: int) -> None:
        # Judging takes no seat, but its environments must not pile up.
        while self._unbegun and not self._failures and len(self._seated) < seats and len(self._playing()) < 2 * seats:
            index = self._unbegun.popleft()
            self._seated.add(index)
            # Python exits without waiting for a daemon thread, which may be stuck in the user's code.
            self._threads[index] = threading.Thread(target=self._play_one, args=(index,), daemon=True)
            self._threads[index].start()

    def _playing(self) -> set[int]:
        return self._threads.keys() - set(self._ended)

    def _play_one(self, index: int) -> None:
        cast, failure = self._casts[index], None
        try:
            cast.episode.play(cast.speaker(partial(self._sample, index)), partial(self._leave, index))
        except BaseException as error:
            failure = error
        with self._changed:
            self._seated.discard(index)
            if failure:
                self._failures.append(failure)
                del self._threads[index]
            else:
                self._ended.append(index)
            self._changed.notify()

    def _leave(self, index: int) -> None:
        with self._changed:
            self._seated.discard(index)
            self._changed.notify()

    def _wait(self) -> None:
        self._changed.wait(_SECONDS_BETWEEN_LOOKS)
        self._while_waiting()

    def _take_ended(self) -> Iterator[int]:
        while self._ended:
            with self._changed:
                del self._threads[index := self._ended.popleft()]
            yield index

    def _abandon(self) -> None:
        """Close every environment that is still open, and give the episodes a moment to end."""
        with self._changed:
            self._is_over, threads = True, dict(self._threads)
        with ExitStack() as closing_all:
            for index in threads:
                closing_all.callback(self._casts[index].episode.close)
        give_up = time.monotonic() + _SECONDS_TO_END
        for thread in threads.values():
            thread.join(max(0, give_up - time.monotonic()))


class LocalStage(Stage):
    """Plays episodes with a local model. Each has a slot in the sampler's cache, from which its next turn continues."""

    _sampler: "LocalSampler"

    def __init__(
        self,
        sampler: "LocalSampler",
        settings: SamplingSettings,
        casts: Sequence[Cast],
        while_waiting: Callable[[], None],
        longest: int,
    ) -> None:
        """`longest` is the most tokens that an episode can reach, with its prompt."""
        super().__init__(sampler, settings, casts, while_waiting)
        self._longest = longest
        self._asked: dict[int, Request] = {}  # the turns that are ready to be sampled
        self._replies: dict[int, Future[Generation]] = {}  # for those, and for the turns that are being sampled
        self._keeps_order = True
        self._joined = 0  # the size of the batch when episodes last joined it

    def play(self) -> Generator[int, None, None]:
        with self._sampler.keeping_cache():
            yield from super().play()

    def _advance(self) -> Iterator[int]:
        size = min(self._sampler.batch_size, len(self._casts))
        for request, generation in self._sampler.as_admitted(self._admit, size, self._longest, self._settings):
            with self._changed:
                self._replies.pop(request.number).set_result(generation)
            yield from self._take_ended()
        with self._changed:
            if self._threads and not (self._ended or self._asked):
                self._wait()
        yield from self._take_ended()

    def _sample(self, index: int, ids: list[int], seed: int, limit: int) -> Generation:
        with self._changed:
            if self._is_over:
                raise _AbandonedError
            self._asked[index] = Request(index, ids, seed, limit)
            reply = self._replies[index] = Future()
            self._changed.notify()
        return reply.result()

    def _admit(self, room: int) -> list[Request]:
        """Return up to `room` turns to add to the batch. The sampler calls this before its decoding steps."""
        with self._changed:
            running = len(self._replies) - len(self._asked)
            if self._keeps_order and 2 * running > self._joined:
                return []
            self._seat(self._sampler.batch_size)
            while self._keeps_order and (away := self._away()) is not None:
                if any(time.monotonic() > self._casts[index].episode.overdue_at for index in away):
                    self._keeps_order = False
                else:
                    self._wait()
                    self._seat(self._sampler.batch_size)
            self._sampler.keep_only(self._seated)
            admitted = [self._asked.pop(index) for index in sorted(self._asked)[:room]]
            self._joined = running + len(admitted)
            return admitted

    def _away(self) -> set[int] | None:
        """Return the episodes that the batch must wait for, or None if there is nothing to wait for."""
        away = self._seated - self._replies.keys()
        has_free_seat = self._unbegun and not self._failures and len(self._seated) < self._sampler.batch_size
        return away if away or has_free_seat else None

    def _wait(self) -> None:
        began = time.perf_counter()
        super()._wait()
        self.waited += time.perf_counter() - began

    def _abandon(self) -> None:
        with self._changed:
            self._is_over = True
            for reply in self._replies.values():
                reply.set_exception(_AbandonedError())
        super()._abandon()


def stage_for(
    sampler: Any,
    settings: SamplingSettings,
    casts: Sequence[Cast],
    longest: int,
    while_waiting: Callable[[], None] = lambda: None,
) -> Stage:
    """Return the stage that suits `sampler`. No episode is longer than `longest` tokens, with its prompt."""
    if hasattr(sampler, "as_admitted"):
        return LocalStage(sampler, settings, casts, while_waiting, longest)
    return Stage(sampler, settings, casts, while_waiting)
