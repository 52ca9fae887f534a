"""The sentence for each built-in check: what happened, where, and what to do."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jmcmc.core.check import Check
from jmcmc.core.sampler import moves
from jmcmc.pytree import describe, entry_name, leaf_names, take
from jmcmc.tracing.no_gradients import stop_gradients

if TYPE_CHECKING:
    from jmcmc.results.result import Result

_FLOAT64 = 'use float64, with jax.config.update("jax_enable_x64", True)'
_IMPROPER = "The target looks improper: give it a proper prior, or bounds with support=."
# Chains in one mode have means well within this many of their own sds of each other.
_SAME_MODE_SDS = 2
_SENTENCES = {
    "BAD_START": (
        "Chain {chain} started off its support, or where the log-density or its gradient is not "
        "finite. Check init and the data. Outside jit and vmap the error says more, and NaN from a "
        "branch that is not taken is dropped from the gradient. A traced call can carry that on."
    ),
    "INFINITE": (
        "{move} met a log-density or log ratio of +inf in chain {chain}. Look for a pole or an "
        "overflow, and exclude it with support=."
    ),
    "OFF_SUPPORT": (
        "{move} drew a value that is off its support or not finite, in chain {chain}. Check the "
        f"draw against support=. If small values round to a bound, {_FLOAT64}."
    ),
    "BAD_WEIGHTS": (
        "{move} found a value whose log-density is NaN, or no possible one, in chain {chain}. "
        "Return -inf for impossible values, and narrow the support to the rest."
    ),
    "BAD_PROPOSAL_DENSITY": (
        "{move} made a proposal whose log_q is not finite, in chain {chain}. Check that log_q is "
        "the density of the proposals."
    ),
    "BAD_REFERENCE": (
        "The reference drew a value at which its own log-density is not finite, in chain {chain}. "
        "Check that the pair (draw, logdensity) is one distribution."
    ),
    "IMPOSSIBLE": (
        "Chain {chain} reached a position whose log-density is not finite. A Conditional or a "
        "RatioMetropolis disagrees with the log-density: see jm.testing.check_conditionals."
    ),
    "NAN_PROPOSAL": (
        "The log-density or log ratio was NaN in {count:,.0f} steps ({share:.2%}){witness}. Those "
        "proposals were rejected, which is right only if they are impossible. If they are, say so "
        "with support=, or return -inf."
    ),
    "DIVERGENT": (
        "{count:,.0f} trajectories ({share:.2%}) were divergent, most in chain {chain}. Regions of "
        "high curvature may be missed: reparameterise, or tune for more "
        "acceptance, as in jm.HMC(acceptance=0.99)."
    ),
    "TREE_DEPTH": (
        "{count:,.0f} trajectories ({share:.2%}) hit the maximum tree depth. That costs speed: "
        "reparameterise, or raise max_depth."
    ),
    "AT_EDGE": (
        "{share:.2%} of steps ended within rounding of a support's boundary, or at integers too "
        "large for their dtype or for floats. Sample that leaf on a log or logit scale, centre "
        f"it, or {_FLOAT64}."
    ),
    "restarted": (
        "Warm-up restarted {count} stranded chain(s), first chain {chain}, from another's place: "
        "the estimated mass around them was negligible."
    ),
    "coarse density": (
        "The log-density is near {size:.2g} in size, where floats are too far apart to decide on "
        f"moves. Drop its constant terms, or {_FLOAT64}."
    ),
    "coarse position": (
        "{entry} varies by little more than the spacing of floats, in it or in its unconstrained "
        f"coordinate. Centre it near 0, bring any distant bound closer, or {_FLOAT64}."
    ),
    "overflow": f"{{entry}} has run off to the largest floats. {_IMPROPER}",
    "improper": f"The density does not fall off as {{entry}} goes to infinity. {_IMPROPER}",
    "still": (
        "{entry} never moved. Check that the sampler proposes changes to it, of a size that can be "
        "accepted. If it is meant to be constant, take it out of the position."
    ),
    "not finite": "Some recorded values of {quantity} are NaN or infinite. Check keep.",
    "idle": "{move} accepted nothing. Make its proposals smaller, or leave its scale to warm-up.",
    "unmixed": (
        "R-hat is {rhat:.3f} for {quantity}, over the limit of {limit:.3f} ({count} such in all): "
        "the chains do not agree, chain {chain} least. Run longer or reparameterise. If they are "
        "in separate modes, {across_modes}."
    ),
    "stuck": (
        "{quantity} differs between chains but never changes within one ({count} such in all). Use "
        "moves that lead from one such value to another. If those are improbable but not "
        "impossible, {across_modes}."
    ),
    "drifting": (
        "The chains are too short to agree on {quantity}, and have not settled: from before their "
        "first draw to their last, they drifted together by {drift:.2g} sd. Warm up for longer, or "
        "reparameterise."
    ),
    "few": (
        "The {part} effective sample size of {quantity} is {ess:.0f}, and it takes {needed} to "
        "trust the estimates. Take more draws or chains, or reparameterise."
    ),
    "short": (
        "With draws={draws:.0f}, the run is too short to show that the chains have converged, "
        "however well they mix. Take at least {least:.0f} draws a chain."
    ),
    "heavy tail": (
        "{quantity} has heavy tails ({count} such in all), which the sampler explores slowly: its "
        "effective sample size is {ess:.0f}, and its sd needs {needed:.0f}. The sd may be well "
        "short, though central quantiles are sound. Sample with thin={thin:.0f}, reparameterise, "
        "or record a bounded or log-scale function of it with keep=."
    ),
    "blocked": (
        "{entry} never changed, and every change to it alone is impossible. The default sampler "
        "moves pairs under a fixed sum. For other constraints, give a move that changes several "
        "entries at once, with jm.Metropolis(propose=...), or sum them out. If it can have only "
        "this value, say so with jm.integer(low, high), whose bounds may be arrays."
    ),
    "tied": (
        "{entry} is in a sum that the density holds fixed, and changing two entries at a time may "
        "not reach every state, as with unequal weights, both margins of a table, or several "
        "allowed totals. Give a move that does, with jm.Metropolis(propose=...), or compute some "
        "entries from the others."
    ),
    "unchanged": (
        "{entry} hardly ever changed, though the density gives another value good odds. Check that "
        "the sampler proposes that value, or take more draws."
    ),
    "unweighed": (
        "{entry} hardly ever changed, but another value is probable once other entries change with "
        "it, as in a spike-and-slab prior. The run cannot weigh the two. Sum the entry out, or "
        "give a move that changes them together, with jm.MetropolisHastings."
    ),
    "far end": (
        "{entry} keeps to one end of its interval, but the density is as high at the other, which "
        "no chain reached. For an angle, move the interval so that its mode is in the middle. "
        "Otherwise {across_modes}."
    ),
    "constant": (
        "{entry} never changed, nor did the rest of its leaf, and with no JAX log-density nothing "
        "shows that it is certain. Check that the sampler can change it. If it is meant to be "
        "constant, take it out of the position."
    ),
    "collapsed": (
        "The step size for {entry} collapsed in warm-up: moves are accepted, but go nowhere. That "
        "happens if the log-density or log ratio is noisy, so that no step is short enough to "
        "reach the target acceptance. Remove the noise, or give the scale yourself."
    ),
    "uncertain sd": (
        "The sd of {quantity} has a standard error of about {error:.0%} ({count} such in all). "
        "Take more draws if you need it. With heavy tails, quantiles are known far better."
    ),
    "apart": (
        "The draws of {quantity} in chain {chain} lie apart from all the others: it is stuck, or "
        "has found another mode. For several modes, {across_modes}."
    ),
    "frozen": "{quantity} is frozen in chain {chain}: it has one value in all the draws.",
    "copies": "All chains are the same. Check that your functions use the key that they are given.",
}


def _across_modes(result: "Result", quantity: int | None) -> str:
    """Advice that this sampler can take."""
    traits = result.kernel.sampler.traits()
    if quantity is not None and (name := _switched_labels(result, quantity)):
        return (
            f"note that the chains hold the same values of {name} in different orders. That is "
            "label switching: order the components, as with support=jm.ordered, or record only "
            "what does not depend on their order, with keep="
        )
    if traits.tempered:
        return "give jm.Tempered more rungs or a reference, or warm up for longer"
    if traits.reads_density:
        return "sample with jm.Tempered"
    return "add a move that jumps between them"


def _switched_labels(result: "Result", quantity: int) -> str | None:
    """The leaf of `quantity`, if its chains' means are far apart, but agree once sorted."""
    shape, stats = result.draw_shape, jax.device_get(result.statistics)
    ends = np.cumsum([leaf.size for leaf in shape.leaves])
    number = int(np.searchsorted(ends, quantity, "right"))
    leaf = shape.leaves[number]
    means, sds = (
        rows[:, ends[number] - leaf.size : ends[number]].reshape(-1, *leaf.shape)
        for rows in (stats.chain_mean, stats.chain_sd)
    )

    def agree(means: np.ndarray, sds: np.ndarray) -> bool:
        return bool((np.ptp(means, axis=0) <= _SAME_MODE_SDS * sds.max(0)).all())

    for axis in range(1, means.ndim):
        order = means.argsort(axis)
        if not agree(means, sds) and agree(
            *(np.take_along_axis(x, order, axis) for x in (means, sds))
        ):
            return leaf_names(shape.tree())[number]
    return None


def sentence(check: Check, result: "Result") -> str:
    """What a failed check of one concrete run means."""
    if check.sentence and not check.details:
        return check.sentence
    details = {name: np.asarray(value).item() for name, value in check.details.items()}
    position = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), result.state.position
    )
    quantity = details.get("quantity")
    if quantity is not None:
        details["quantity"] = entry_name(result.draw_shape.tree(), quantity)
    if "entry" in details:
        details["entry"] = entry_name(position, details["entry"])
    if "move" in details:
        parts = [(name, part.traits().label) for name, part in moves(result.kernel.sampler)]
        names = [f"{kind} (block {name})" if name else kind for name, kind in parts]
        details["move"] = [*names, "Warm-up"][details["move"]]
    if "tail" in details:
        details["part"] = "tail" if details["tail"] else "bulk"
    if check.topic in ("unmixed", "stuck", "apart", "far end"):
        details["across_modes"] = _across_modes(result, quantity)
    details["block"] = f" of block {check.block}" if check.block else ""
    details["witness"] = ""
    if check.topic == "NAN_PROPOSAL" and result.sampler_statistics.before_nan:
        witness = describe(
            take(
                jax.device_get(stop_gradients(result.sampler_statistics.before_nan[0])),
                details["chain"],
            )
        )
        where = "at" if details.get("located") else "in a proposal from"
        details["witness"] = f", for example {where} {witness} in chain {details['chain']}"
    return (check.sentence or _SENTENCES[check.topic]).format(**details)
