"""Runs the benchmark of many tenants. Start it with `benchmarks/run-tenants`, which sets up what it needs."""

import argparse
import asyncio
import sys
from collections.abc import Collection, Sequence

from benchmarks.report import describe_machine
from benchmarks.tenants import report
from benchmarks.tenants.damage import flip_bytes
from benchmarks.tenants.population import Population, in_use, populated
from benchmarks.tenants.routes import RouteResult, compare_routes
from benchmarks.tenants.trials import BURDENS, BURDENS_OF_DAMAGE, Burden, Trial, run_trials
from tests.support import images
from tests.support.harness import REPOSITORY
from tests.support.tenants.misbehaviour import allow_many_descriptors

FULL_SIZE = 1000
NAMES = ["routes", *(burden.__name__ for burden in (*BURDENS, *BURDENS_OF_DAMAGE))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run-tenants")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--servers", type=int, default=FULL_SIZE, help="the size of the daemon, from 100")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/scale.md")
    arguments = parser.parse_args()

    is_partial = arguments.names or arguments.servers != FULL_SIZE
    if any(name not in NAMES for name in arguments.names) or (is_partial and arguments.write):
        parser.error(f"give --write alone, or some of {', '.join(NAMES)}")
    return arguments


async def measure_routes(small: Population, large: Population) -> list[RouteResult]:
    async with in_use(small), in_use(large):
        results = await asyncio.to_thread(list, compare_routes(small, large))
    print(report.ROUTES_HEADER, *map(report.route_row, results), "", sep="\n", flush=True)
    return results


async def measure_burdens(population: Population, burdens: Sequence[Burden], names: Collection[str]) -> list[Trial]:
    """Measure those of the burdens that have one of the names."""
    trials = []
    async with in_use(population):
        async for trial in run_trials(population, [burden for burden in burdens if burden.__name__ in names]):
            trials.append(trial)
            print(report.trial_row(trial), flush=True)
            for problem in filter(None, [trial.failure, *trial.errors[:3]]):
                print(f"  {trial.burden.__name__}: {problem[:500]}", file=sys.stderr)
    return trials


def main() -> int:
    arguments = parse_arguments()
    names = arguments.names or NAMES
    images.make_all()
    allow_many_descriptors()

    routes = []
    with populated(arguments.servers) as population:
        if "routes" in names:
            with populated(arguments.servers // 10) as small:
                routes = asyncio.run(measure_routes(small, population))
        print(report.TRIALS_HEADER, flush=True)
        trials = asyncio.run(measure_burdens(population, BURDENS, names))
        flip_bytes(population.daemon)
        trials += asyncio.run(measure_burdens(population, BURDENS_OF_DAMAGE, names))

    print(f"\n{describe_machine()}")
    if arguments.write:
        page = REPOSITORY / "docs/scale.md"
        trial_rows = map(report.trial_row, trials)
        report.write_section(page, "burdens", [report.TRIALS_HEADER, *trial_rows, "", describe_machine()])
        report.write_section(page, "routes", [report.ROUTES_HEADER, *map(report.route_row, routes)])
    return 0 if all(result.holds for result in [*routes, *trials]) else 1


if __name__ == "__main__":
    sys.exit(main())
