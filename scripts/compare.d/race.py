"""Runs contenders in turn, and at the same distance between cores."""

from collections.abc import Callable, Mapping

from table import Contender, Rounds
from work import Failed, Place, Timings, Verbcast, Work, note

MOVED = 1.7
"""Cores that share no cache are 3 to 4 times as far apart as those that do."""
SPARE_RUNS = 2
"""For each contender in a round."""


def distance_us(ours: Verbcast) -> float:
    """How long a cache line takes from one core to another."""
    try:
        return ours(Work("latency", Place("shm", 2), (8,), 0.01))[8].time_us
    except Failed:
        # Its own turn says why.
        return 0


def is_alike(first: float, second: float) -> bool:
    return max(first, second) <= MOVED * min(first, second)


class Race:
    def __init__(self, rounds: int, distance: Callable[[], float] = lambda: 0) -> None:
        self.rounds = rounds
        self.distance = distance
        self.failures = 0

    def run(self, work: Work, contenders: Mapping[str, Contender], rounds: int = 0) -> Rounds:
        results: Rounds = {name: [] for name in contenders}
        for _ in range(rounds or self.rounds):
            timings = self.fair_round(work, contenders)
            contenders = {name: contenders[name] for name in timings}
            for name, so_far in results.items():
                results[name] = [*so_far, timings[name]] if name in timings else []
        return results

    def fair_round(self, work: Work, contenders: Mapping[str, Contender]) -> dict[str, Timings]:
        """Goes on until all have run at one distance, whomever that favours."""
        contenders, spare = dict(contenders), SPARE_RUNS * len(contenders)
        distance = self.distance()
        timings: dict[str, Timings] = {}
        begun = [(distance, timings)]
        while waiting := [name for name in contenders if name not in timings]:
            name = waiting[0]
            try:
                timings[name] = contenders[name](work)
            except Failed as failure:
                note(f"{name}: {failure}")
                del contenders[name]
                self.failures += 1
            if not is_alike(distance, now := self.distance()):
                outcome = "is dropped" if spare else "counts all the same"
                note(f"cores moved ({distance:.2f} to {now:.2f} us); {name}'s run {outcome}")
                if spare:
                    spare -= 1
                    timings.pop(name, None)
                    begun.append((now, {}))
                    distance, timings = next(one for one in begun if is_alike(one[0], now))
        return {name: timings[name] for name in contenders}
