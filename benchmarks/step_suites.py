"""Suites scored in steps per second, or in seconds."""

from benchmarks.job import Job, Row
from benchmarks.plan import Plan
from benchmarks.steps import WALKS, Size
from benchmarks.tables import best, compare, number, table

CPU_STEPS = {"2-d": 10, "10-d": 2, "50-d": 1}  # Cheaper steps are run longer.


def walk(plan: Plan) -> None:
    """Random-walk Metropolis at a fixed scale, against BlackJAX with its faster type of key."""
    all_chains, models = _walk_chains(plan), plan.among(WALKS)
    rows = plan.runner.run(walk_jobs(plan))
    for name, mine in _by_entrant(plan, rows).items():
        cases = {
            f"{model}, {chains:,} chains": (
                best(mine, model=model, chains=chains),
                best(_of_task(rows, "by_blackjax"), model=model, chains=chains),
            )
            for model in models
            for chains in all_chains
        }
        compare(f"Random walk, steps per second: {name}", cases)


def walk_jobs(plan: Plan) -> list[Job]:
    def arguments(model: str) -> Row:
        longer = CPU_STEPS[model]
        limits = (100_000, 3e9) if plan.gpu else (30_000 * longer, 1e6 * longer)
        return {"model": model, "sizes": [_size(chains, *limits) for chains in _walk_chains(plan)]}

    entrants = [("sample", "jmcmc", {"engine": engine}) for engine in _engines(plan)]
    entrants += [] if plan.gpu else [("kernel", "jmcmc", {})]
    entrants += [] if plan.jmcmc_only else [("blackjax", "blackjax", {})]
    return [
        plan.job(f"steps.walk_by_{way}", library, arguments(model) | options, _repeats(plan))
        for way, library, options in entrants
        for model in plan.among(WALKS)
    ]


def quickstart(plan: Plan) -> None:
    """The pump-failure example: its cold time, and its steps against the same on BlackJAX."""
    rows = plan.runner.run(quickstart_jobs(plan))
    call = best(_of_task(rows, "quick_start"))
    times = {"From import, s": "cold", "First call, s": "first_call", "Later calls, s": "seconds"}
    line = {column: number(call[name]) for column, name in times.items()}
    table("The quick start's call", [line | {"ok": call.count("ok")}])
    for name, mine in _by_entrant(plan, rows).items():
        cases = {
            f"{chains:,} chains": (
                best(mine, chains=chains),
                best(_of_task(rows, "by_blackjax"), chains=chains),
            )
            for chains in _pump_chains(plan)
        }
        compare(f"Pump failures, Gibbs sweeps per second: {name}", cases)


def quickstart_jobs(plan: Plan) -> list[Job]:
    limits = (3000, 5e7) if plan.gpu else (20_000, 2e5)
    sizes = {"sizes": [_size(chains, *limits) for chains in _pump_chains(plan)]}
    jobs = [plan.job("steps.quick_start", "jmcmc", {})]
    for engine in _engines(plan):
        arguments = sizes | {"engine": engine}
        jobs.append(plan.job("steps.pumps_by_sample", "jmcmc", arguments, _repeats(plan)))
    if not plan.jmcmc_only:
        jobs.append(plan.job("steps.pumps_by_blackjax", "blackjax", sizes, _repeats(plan)))
    return jobs


def diagnostics(plan: Plan) -> None:
    """What the diagnostics cost, beside the rest of a call to `jm.sample`."""
    lines = []
    for chains in plan.chains or [4, 4096]:
        size = {"chains": chains, "draws": plan.draws or 1000}
        alone = best(plan.runner.run([plan.job("steps.diagnostics", "jmcmc", size, 1, slow=True)]))
        for sampler in plan.samplers or ["default", "Metropolis"]:
            job = plan.job(
                "steps.checked_sample", "jmcmc", size | {"sampler": sampler}, 1, slow=True
            )
            whole = best(plan.runner.run([job]))
            line = {"Size": f"{chains:,} x {size['draws']:,} x 10", "Sampler": sampler}
            for when, name in (("First call", "first_call"), ("Warm", "seconds")):
                line[f"{when}: diagnostics, s"] = number(alone[name])
                line[f"{when}: whole call, s"] = number(whole[name])
                share = alone[name] and whole[name] and alone[name] / whole[name]
                line[f"{when}: share"] = number(share)
            lines.append(line)
    table("Diagnostics: under a share of 0.5, they cost less than the sampling", lines)


def _size(chains: int, steps: int, chain_steps: float) -> Size:
    """Within both limits, and thinned, so that recording is a small part of the work."""
    draws = min(max(50_000 // chains, 20), 1000)
    return chains, draws, max(int(min(steps, chain_steps / chains) / draws), 1)


def _walk_chains(plan: Plan) -> list[int]:
    return list(plan.by_device(plan.chains, [4, 1024], [4, 1024, 16384, 65536]))


def _pump_chains(plan: Plan) -> list[int]:
    return list(plan.by_device(plan.chains, [4, 1024], [1024, 16384]))


def _engines(plan: Plan) -> list[str]:
    return list(plan.by_device(plan.engines, ["auto"], ["fused", "scan"]))


def _repeats(plan: Plan) -> int:
    return 1 if plan.gpu else 3


def _of_task(rows: list[Row], ending: str) -> list[Row]:
    return [row for row in rows if row["job"].split()[0].endswith(ending)]


def _by_entrant(plan: Plan, rows: list[Row]) -> dict[str, list[Row]]:
    entrants = {
        f"jm.sample, {engine} engine": [row for row in rows if row.get("engine") == engine]
        for engine in _engines(plan)
    }
    entrants["jm.kernel in the same loop as the rival"] = _of_task(rows, "by_kernel")
    return {name: mine for name, mine in entrants.items() if mine}
