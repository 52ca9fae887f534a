"""Suites scored in effective draws per second."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks import nutpie_peer, scoring, synthetic
from benchmarks.job import Job, Row
from benchmarks.models import NAMES
from benchmarks.plan import Plan
from benchmarks.tables import best, compare, number, outcomes, table

CHEES = "blackjax chees"
DENSE, DIAGONAL, LOW_RANK = "blackjax welford_dense", "blackjax fisher_diag", "blackjax low_rank"
ALL_NUTS = ("numpyro dense", DENSE, LOW_RANK, DIAGONAL, "numpyro diag")
# The NUTS that won on a CPU. A run with many chains has no time to try all five.
BEST_NUTS = dict.fromkeys(NAMES, DENSE) | {
    "eight_schools": "numpyro diag",
    "sblrc": LOW_RANK,
    "gp": LOW_RANK,
}
MANY_CHAINS = 64  # From here, peers run vectorised and short, and ChEES joins them.
SHORT_WARMUP, FEW_DRAWS = 300, 200
COSTLIEST = "logistic"  # Its time goes on one matrix product, which vectorised chains share.


@dataclass(frozen=True)
class Contest:
    """jmcmc against the peers, on some models."""

    plan: Plan
    models: Sequence[str]
    chains: int
    draws: int = 1000
    large: bool = False

    def ours(self, model: str, sampler: str = "default", engine: str = "auto") -> Job:
        arguments = {"model": model, "sampler": sampler, "engine": engine, "chains": self.chains}
        arguments["draws"] = self._draws(model)
        return self._job("effective.ours", "jmcmc", arguments)

    def peer(self, model: str, sampler: str, layout: str, warmup: int, bar: float = 0) -> Job:
        draws = FEW_DRAWS if self.chains >= MANY_CHAINS else self._draws(model)
        arguments = {"model": model, "sampler": sampler, "layout": layout, "chains": self.chains}
        arguments |= {"warmup": warmup, "draws": draws}
        return self._job("effective.peer", sampler.split()[0], arguments, bar)

    def _draws(self, model: str) -> int:
        return self.plan.draws or (FEW_DRAWS if model == COSTLIEST else self.draws)

    def _job(self, task: str, library: str, arguments: Row, bar: float = 0) -> Job:
        return self.plan.job(task, library, arguments, 1 if self.large else 5, self.large, bar)

    def race(self, model: str, samplers: Sequence[str], vary: bool) -> list[Row]:
        """Each sampler in turn; then the best with a short warm-up, and the best vectorised."""
        rows: list[Row] = []

        def enter(sampler: str, layout: str, warmup: int, bar: float) -> None:
            rows.extend(self.plan.runner.run([self.peer(model, sampler, layout, warmup, bar)]))
            scoring.judge_by_peers(rows)

        def to_beat() -> float:
            return max((each.speed for each in outcomes(rows) if each.runs), default=0)

        layout = "vmap" if model == COSTLIEST else "threads"
        for sampler in samplers:
            enter(
                sampler, layout, 1000 if vary else min(SHORT_WARMUP, self._draws(model)), to_beat()
            )
        if vary and rows:
            enter(best(rows)["sampler"], layout, SHORT_WARMUP, to_beat())
            enter(best(rows)["sampler"], "vmap", best(rows)["warmup"], 0)
        return rows

    def run(self, title: str, samplers: Sequence[str], peers: Mapping[str, Sequence[str]]) -> None:
        """Time jmcmc's `samplers` and each model's `peers`, and print the tables."""
        plan, many = self.plan, self.chains >= MANY_CHAINS
        samplers = plan.samplers or samplers
        engines = plan.by_device(
            plan.engines, ["auto"], ["auto", "fused" if self.large else "scan"]
        )
        jobs = [self.ours(m, s, e) for e in engines for s in samplers for m in self.models]
        rivals = {} if plan.jmcmc_only else {model: peers[model] for model in self.models}
        if many:
            jobs += [self.peer(m, s, "vmap", SHORT_WARMUP) for m in rivals for s in rivals[m]]
        rows = plan.runner.run(jobs)
        if not many:
            vary = set(self.models) <= set(NAMES)
            rows += [row for model in rivals for row in self.race(model, rivals[model], vary)]
        if plan.gpu and not plan.engines:
            rows += plan.runner.run(self._untried_engines(rows, engines[1]))
        for model in self.models:
            scoring.judge_by_peers([row for row in rows if row["model"] == model])
        self._print(f"{title}, {self.chains:,} chains, ESS per second", rows, samplers)

    def _untried_engines(self, rows: list[Row], tried: str) -> list[Job]:
        """Where "auto" chose the engine that also ran by name, the other one is still to run."""
        other = "scan" if tried == "fused" else "fused"
        return [
            self.ours(each["model"], each["sampler"], other)
            for each in outcomes(_of_jmcmc(rows), engine="auto")
            if (each["ran_on"] or "").startswith(tried)
        ]

    def _print(self, title: str, rows: list[Row], samplers: Sequence[str]) -> None:
        ours, peers = _of_jmcmc(rows), _of_jmcmc(rows, False)
        nuts = [row for row in peers if row["sampler"] != CHEES]
        vectorised = [row for row in peers if row["layout"] == "vmap"]

        def show(subtitle: str, mine: list[Row], rivals: list[Row]) -> None:
            models = [m for m in self.models if any(row["model"] == m for row in mine + rivals)]
            cases = {m: (best(mine, model=m), best(rivals, model=m)) for m in models}
            if mine:
                compare(f"{title}: {subtitle}", cases)

        for sampler in samplers:
            by_engine = {
                engine: [r for r in ours if (r["sampler"], r["engine"]) == (sampler, engine)]
                for engine in ("auto", "scan", "fused")
            }
            for engine, mine in by_engine.items():
                rivals = nuts if sampler == "NUTS" else peers
                show(f"{sampler} sampler, {engine} engine, against the best peer", mine, rivals)
            if 0 < len(vectorised) < len(peers) and not self.large:
                show(
                    f"{sampler} sampler against that peer vectorised", by_engine["auto"], vectorised
                )
            for engine in ("scan", "fused"):
                if by_engine[engine]:
                    show(
                        f"{sampler} sampler, auto against {engine}",
                        by_engine["auto"],
                        by_engine[engine],
                    )


def posteriors(plan: Plan) -> None:
    """Eight posteriordb posteriors, against the best BlackJAX or NumPyro configuration."""
    for chains in plan.by_device(plan.chains, [4], [1024, 16384]):
        contest = Contest(plan, plan.among(NAMES), chains)
        if chains < MANY_CHAINS:
            contest.run("posteriordb", ["default", "NUTS"], dict.fromkeys(NAMES, ALL_NUTS))
        else:
            contest.run("posteriordb", ["default"], {m: (CHEES, BEST_NUTS[m]) for m in NAMES})


def large(plan: Plan) -> None:
    """Large models, on one seed and with fewer draws."""
    models = plan.among(synthetic.LARGE)
    for chains in plan.by_device(plan.chains, [4], [1024]):
        if chains < MANY_CHAINS:
            correlated = dict.fromkeys(("gaussian", "hierarchical"), (LOW_RANK, DIAGONAL))
            peers = dict.fromkeys(models, (DIAGONAL,)) | correlated
        else:
            peers = dict.fromkeys(models, (CHEES,))
        draws = 500 if chains < MANY_CHAINS else FEW_DRAWS
        Contest(plan, models, chains, draws, large=True).run("Large models", ["default"], peers)


def heldout(plan: Plan) -> None:
    """Six models shaped like other posteriordb entries, which nothing should be tuned on."""
    models = plan.among(synthetic.HELD_OUT)
    for chains in plan.by_device(plan.chains, [4], [1024]):
        peers = (LOW_RANK, DIAGONAL) if chains < MANY_CHAINS else (CHEES, LOW_RANK)
        Contest(plan, models, chains).run("Held out", ["default"], dict.fromkeys(models, peers))


def nutpie(plan: Plan) -> None:
    """Four posteriors against nutpie, through PyMC."""
    contest, cases = Contest(plan, plan.among(nutpie_peer.MODELS), 4), {}
    for model in contest.models:
        arguments = {"model": model, "chains": 4, "draws": plan.draws or contest.draws}
        jobs = [] if plan.jmcmc_only else [plan.job("nutpie_peer.trials", "nutpie", arguments)]
        rows = plan.runner.run(jobs, plan.nutpie_python)
        # Its settings share one compiled model, which only the first pays for.
        rival = best(row | {"cold": rows[0].get("cold")} for row in rows)
        cases[model] = best(plan.runner.run([contest.ours(model)])), rival
    compare("Against nutpie, 4 chains, ESS per second", cases)


def datasets(plan: Plan, count: int = 200) -> None:
    """Small regressions under one vmap, against vmapped BlackJAX."""
    entries: list[tuple[str, str, int | None]] = [("jmcmc", "default", None)]
    if not plan.jmcmc_only:
        entries += [("blackjax", sampler, SHORT_WARMUP) for sampler in (DENSE, LOW_RANK)]
    size = {"count": count, "chains": 4, "draws": plan.draws or 1000}
    jobs = [
        plan.job("effective.datasets", library, size | {"sampler": s, "warmup": warmup}, 1, True)
        for library, s, warmup in entries
    ]
    rows = plan.runner.run(jobs)
    ours, rival = best(_of_jmcmc(rows)), best(_of_jmcmc(rows, False))
    compare("Small data sets, summed ESS per second", {f"{count} regressions": (ours, rival)})
    print(f"Right: {ours['right_sets']} (rival: {rival['right_sets']}). ok: {ours['ok_sets']}.")


def hard(plan: Plan) -> None:
    """Posteriors on which a run must be right, or else not ok."""
    lines = []
    for chains in plan.by_device(plan.chains, [4], [1024]):
        contest = Contest(plan, plan.among(synthetic.HARD), chains)
        jobs = [
            plan.job(job.task, "jmcmc", job.arguments, seeds=20)
            for model in contest.models
            for job in [contest.ours(model, sampler) for sampler in plan.samplers or ["default"]]
        ]
        for each in outcomes(plan.runner.run(jobs)):
            verdicts = [(row["right"], row["ok"]) for row in each.runs]
            misses = [row.get("miss", 0) for row in each.runs if row["ok"]]
            lines.append(
                {
                    "Model": each["model"],
                    "Sampler": each["sampler"],
                    "Chains": chains,
                    "Right and ok": verdicts.count((True, True)),
                    "Right, not ok": verdicts.count((True, False)),
                    "Wrong, not ok": verdicts.count((False, False)),
                    "False ok": verdicts.count((False, True)),
                    "Worst error when ok, in tolerances": number(max(misses, default=None)),
                }
            )
    table("Hard posteriors, runs by verdict", lines)


def _of_jmcmc(rows: list[Row], wanted: bool = True) -> list[Row]:
    return [row for row in rows if ("jmcmc" in row["libraries"]) == wanted]
