"""How near `--schedule auto` comes to the best forced schedule and block size."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median

from local import works
from race import Race
from table import Rounds, choice_text, middle, ratios, show, size_text, time_text
from work import Place, Timings, Verbcast, Work


def only(ours: Verbcast, sizes: tuple[int, ...], work: Work) -> Timings:
    return ours(replace(work, sizes=sizes))


def fastest(results: Rounds, size: int) -> str:
    ran = [name for name, rounds in results.items() if rounds and size in rounds[0]]
    return min(ran, key=lambda name: middle(results[name], size).time_us)


def judge(args: Namespace, race: Race, ours: Verbcast, work: Work) -> list[float]:
    forced, survey = {}, {}
    blocks = sorted(args.block_sizes)
    for schedule in args.schedules:
        for smaller, block in zip([-1, *blocks], blocks, strict=False):
            # What fits in a smaller block goes the same way in this one.
            if sizes := tuple(size for size in work.sizes if size > smaller):
                name = f"{schedule}, {size_text(block)}"
                forced[name] = ours.given(f"--schedule={schedule}", f"--block-size={block}")
                survey[name] = partial(only, forced[name], sizes)
    failures = race.failures
    surveyed = race.run(work, survey, rounds=1)
    if race.failures > failures:
        return []
    rows = [
        {"forced": name, **{size_text(size): time_text(t.time_us) for size, t in one.items()}}
        for name, (one,) in surveyed.items()
    ]
    show(f"{work}; each forced choice, once", rows)

    # The best of many noisy times is too good, so the winners run again, in turn with auto.
    winners = {size: fastest(surveyed, size) for size in work.sizes}
    final = {
        name: partial(only, forced[name], tuple(s for s in work.sizes if winners[s] == name))
        for name in winners.values()
    }
    results = race.run(work, {"auto": ours.given("--schedule=auto"), **final})
    if race.failures > failures:
        return []
    rows, over = [], []
    for size, winner in winners.items():
        auto = middle(results["auto"], size)
        over.append(median(ratios(results["auto"], results[winner], size)))
        row = {"size": size_text(size), "auto": time_text(auto.time_us), "chose": choice_text(auto)}
        row |= {"best": time_text(middle(results[winner], size).time_us), "forced as": winner}
        rows.append({**row, "auto over best": f"{over[-1]:.2f}"})
    show(str(work), rows)
    return over


def grid(args: Namespace, race: Race, ours: Verbcast) -> None:
    over = []
    for members in args.members:
        place = Place("verbs" if args.fabric == "rxe" else args.fabric, members)
        if args.fabric == "shaped":
            place = Place("tcp", members, hosts=members // args.members_per_host, mbit_s=args.rate)
        for work in works(args, place):
            over += judge(args, race, ours, work)
    if over:
        print(f"\nauto over best: geometric mean {geometric_mean(over):.2f}, worst {max(over):.2f}")
