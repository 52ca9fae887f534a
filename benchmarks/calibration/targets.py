"""Targets with known moments, easy and hard, and the settings to run each with."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import special
from scipy import stats as exact

import jmcmc as jm
from benchmarks import synthetic
from benchmarks.models import UNIT_INTERVAL, Model, Position

_RARE_LOGITS = special.logit(np.geomspace(0.5, 1e-5, 100))


@dataclass(frozen=True)
class Case:
    """`options` go to `jm.sample`. Only leaves that are in `model.mean` are judged.

    `neck` is a funnel's scale and its 1% quantile, which is judged too.
    """

    model: Model
    options: dict[str, Any] = field(default_factory=dict)
    runs: int = 200
    neck: tuple[str, float] | None = None


def _independent(logpdf: Any, law: Any, init: Any, support: Any = jm.real) -> Model:
    """Entries that each have the density `logpdf`, and the moments of SciPy's `law`."""
    mean, sd = {"x": law.mean()}, {"x": law.std()}
    return Model(lambda p: logpdf(p["x"]).sum(), {"x": init}, {"x": support}, mean=mean, sd=sd)


def skewed(size: int) -> Model:
    """Logs of Gamma(4) variables, around 3 and on scales from 1 to 10."""
    scale = np.geomspace(1, 10, size)

    def logpdf(x: jax.Array) -> jax.Array:
        return 4 * (x - 3) / scale - jnp.exp((x - 3) / scale)

    return _independent(logpdf, exact.loggamma(4, 3, scale), np.zeros(size))


def lognormal(sd: float) -> Model:
    sds = np.array([sd])

    def logpdf(x: jax.Array) -> jax.Array:
        return stats.norm.logpdf(jnp.log(x), 0, sds) - jnp.log(x)

    return _independent(logpdf, exact.lognorm(sds), np.ones(1), jm.positive)


def student(freedom: float) -> Model:
    freedoms = np.array([freedom])
    return _independent(lambda x: stats.t.logpdf(x, freedoms, 3), exact.t(freedoms, 3), np.zeros(1))


def constrained() -> Model:
    """One leaf on each of four supports."""
    counts = np.array([2.0, 5, 9])

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.gamma.logpdf(p["rate"], 3)
            + stats.beta.logpdf(p["share"], 2, 7)
            + ((counts - 1) * jnp.log(p["weights"])).sum()
            + stats.norm.logpdf(p["pair"], 3).sum()
        )

    init = {"rate": 1.0, "share": 0.5, "weights": np.ones(3) / 3, "pair": np.array([0.0, 1])}
    support = {"rate": jm.positive, "share": UNIT_INTERVAL, "weights": jm.simplex}
    laws = {"rate": exact.gamma(3), "share": exact.beta(2, 7)}
    laws["weights"] = exact.beta(counts, counts.sum() - counts)
    mean = {name: law.mean() for name, law in laws.items()}
    sd = {name: law.std() for name, law in laws.items()}
    mean["pair"] = 3 + np.array([-1, 1]) / np.pi**0.5
    sd["pair"] = np.full(2, np.sqrt(1 - 1 / np.pi))
    return Model(logdensity, init, support | {"pair": jm.ordered}, mean=mean, sd=sd)


def rare_bits() -> Model:
    """Bits that are set from half the time to once in 100,000. No run could know every sd."""
    return Model(lambda p: p["x"] @ _RARE_LOGITS, {"x": np.zeros(len(_RARE_LOGITS), bool)})


def rare_counts() -> Model:
    """Poisson counts, with means from 5 to 0.001."""
    rates = np.geomspace(5, 1e-3, 6)

    def logdensity(p: Position) -> jax.Array:
        return stats.poisson.logpmf(p["x"], rates).sum()

    return Model(logdensity, {"x": np.zeros(6, int)}, {"x": jm.integer(0)})


def lingering(probabilities: np.ndarray, steps: float) -> jm.Sampler:
    """Bits `x` with these probabilities, each of which stays set for `steps` on average."""
    off = np.full(len(probabilities), 1 / steps)
    on = off * probabilities / (1 - probabilities)

    def draw(key: jax.Array, p: Position) -> Position:
        return {"x": p["x"] ^ (jax.random.uniform(key, on.shape) < jnp.where(p["x"], off, on))}

    return jm.Conditional(draw)


def non_centred_schools() -> Model:
    y, sigma = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])

    def logdensity(p: Position) -> jax.Array:
        prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
        theta = p["mu"] + p["tau"] * p["eta"]
        return prior + (stats.norm.logpdf(p["eta"]) + stats.norm.logpdf(y, theta, sigma)).sum()

    init = {"eta": np.zeros(8), "mu": 0.0, "tau": 1.0}
    return replace(synthetic.model("centred_schools"), logdensity=logdensity, init=init)


def two_modes(gap: float) -> Model:
    """Unit normals with weights 0.8 and 0.2. Half of the starts are nearer to each."""
    weights, centres = np.array([0.8, 0.2]), np.array([-gap, gap]) / 2

    def logdensity(p: Position) -> jax.Array:
        return jax.nn.logsumexp(np.log(weights) + stats.norm.logpdf(p["x"], centres))

    def init(key: jax.Array) -> Position:
        return {"x": 10 * jax.random.normal(key)}

    mean, sd = weights @ centres, np.sqrt(1 + weights.prod() * gap**2)
    return Model(logdensity, init, mean={"x": mean}, sd={"x": sd})


def easy() -> dict[str, Case]:
    """Every alarm here is a false one."""
    ten, bits = skewed(10), rare_bits()
    slow_bits = {"sampler": lingering(special.expit(_RARE_LOGITS), 3)}
    return {
        "1-d": Case(skewed(1), runs=500),
        "10-d": Case(ten),
        "100-d": Case(skewed(100), runs=60),
        "1,000-d": Case(skewed(1000), runs=20),
        "10-d, 1 chain": Case(ten, {"chains": 1}),
        "10-d, 64 chains of 100": Case(ten, {"chains": 64, "draws": 100}, 100),
        "10-d, 4,096 chains of 10": Case(ten, {"chains": 4096, "draws": 10}, 30),
        "10-d, `store=False`": Case(ten, {"store": False}),
        "1-d, `Metropolis()`": Case(skewed(1), {"sampler": jm.Metropolis()}),
        "four supports": Case(constrained()),
        "rare bits": Case(bits),
        "rare bits that linger": Case(replace(bits, logdensity=None), slow_bits, 100),
        "rare counts": Case(rare_counts(), runs=100),
    }


def hard() -> dict[str, Case]:
    """Some or all of these runs are wrong."""
    one, ten = skewed(1), skewed(10)
    funnel, centred = synthetic.model("funnel"), synthetic.model("centred_schools")
    wide = synthetic.funnel(np.random.default_rng(0), 99)
    necks = ("v", exact.norm(0, 3).ppf(0.01)), ("tau", synthetic.schools_quantile(0.01))
    many = {"chains": 1024, "draws": 20}
    exact_t = jm.Conditional(lambda key, _: {"x": 3 + jax.random.t(key, 3, (1,))})

    def walk(scale: float, **options: int) -> dict[str, Any]:
        return {"sampler": jm.Metropolis(scale), **options}

    return {
        "funnel": Case(funnel, runs=100, neck=necks[0]),
        "funnel, 100-d": Case(wide, runs=100, neck=necks[0]),
        "funnel, 1,024 chains of 20": Case(funnel, many, 10, necks[0]),
        "centred schools": Case(centred, runs=100, neck=necks[1]),
        "centred schools, 1,024 chains of 20": Case(centred, many, 10, necks[1]),
        "non-centred schools": Case(non_centred_schools(), runs=300),
        "banana": Case(synthetic.model("banana"), runs=300),
        "Student's t, 5 degrees": Case(student(5)),
        "Student's t, 3 degrees": Case(student(3)),
        "Student's t, 3 degrees, exact draws": Case(student(3), {"sampler": exact_t}),
        "log-normal": Case(lognormal(1)),
        "two modes": Case(two_modes(20)),
        "two modes, 16 chains": Case(two_modes(20), {"chains": 16}, 50),
        "10-d, 100 draws": Case(ten, {"draws": 100}),
        "10-d, 10 steps of warm-up": Case(ten, {"warmup": 10}),
        "`Metropolis(0.1)`": Case(one, walk(0.1)),
        "`Metropolis(0.5)`": Case(one, walk(0.5)),
        "`Metropolis(5.0)`": Case(one, walk(5.0)),
        "`Metropolis(0.5)`, 1 chain": Case(one, walk(0.5, chains=1)),
        "`Metropolis(0.5)`, 1,024 chains of 20, no warm-up": Case(
            one, walk(0.5, warmup=0, **many), 50
        ),
    }
