"""A run's identity covers every array that its functions hold, and is the same in any process."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.run.setup import prepare
from jmcmc.tracing import fingerprint
from jmcmc.tracing.staging import stage
from tests.checks import doubtful, key
from tests.long.test_refusals import contents

DATA = np.linspace(1, 3, 5000, dtype=np.float32)
OTHER = np.concatenate([DATA[:2500], DATA[2500:2501] + 1, DATA[2501:]])


def helper(data):
    return jax.jit(lambda x: -((x - data) ** 2).mean())


def with_jvp(value, slope):
    function = jax.custom_jvp(value)
    function.defjvp(lambda xs, ts: (function(*xs), slope(*xs) * ts[0]))
    return function


def with_vjp(value, slope):
    function = jax.custom_vjp(value)
    function.defvjp(lambda x: (function(x), x), lambda x, weight: (slope(x) * weight,))
    return function


def in_while_loop(f):
    return lambda x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (1, f(x)), (0, x))[1]


def in_map(f):
    return lambda x: jax.lax.map(f, x[None]).sum()


def in_cond(f):
    return lambda x: jax.lax.cond(x > -99, f, jnp.sin, x)


PLACES = {
    "map": in_map,
    "cond": in_cond,
    "while_loop": in_while_loop,
    "checkpoint": jax.checkpoint,
    "custom_jvp": lambda f: with_jvp(f, jnp.cos),
    "custom_vjp": lambda f: with_vjp(f, jnp.cos),
    "a jvp rule": lambda f: with_jvp(lambda x: -x * x, f),
    "a vjp rule": lambda f: with_vjp(lambda x: -x * x, f),
    "custom_root": lambda f: (
        lambda x: jax.lax.custom_root(
            lambda y: y - x, x, lambda _, y: f(y), lambda g, y: y / g(1.0)
        )
    ),
    "all nested": lambda f: jax.jit(in_cond(jax.checkpoint(in_map(with_vjp(f, jnp.cos))))),
}


def parts(logdensity=jnp.cos, init=0.5, sampler=None, support=None):
    setup = prepare(key(), logdensity, init, sampler, support, None, None, "auto")
    return setup.identity()


def differing(first, second):
    return {name for name in first if first[name] != second[name]}


@pytest.mark.quick
@pytest.mark.parametrize("place", PLACES)
def test_data_that_a_jitted_helper_holds(place):
    first, other = (parts(PLACES[place](helper(data))) for data in (DATA, OTHER))
    assert "data" in differing(first, other)
    fingerprint._of_program.cache_clear()
    assert first == parts(PLACES[place](helper(DATA.copy())))


def test_the_code_of_a_custom_derivative():
    first, other = (parts(with_jvp(jnp.sin, slope)) for slope in (jnp.cos, jnp.tanh))
    assert differing(first, other) == {"model"}


class Own(jm.Sampler):
    shift: object = jm.static()

    def step(self, key, target, state):
        return state.replace(position=self.shift(state.position))


@pytest.mark.parametrize(
    ("part", "call"),
    [
        ("sampler", lambda f: {"sampler": jm.Conditional(lambda key, x: f(x))}),
        ("sampler", lambda f: {"sampler": Own(f)}),
        ("support", lambda f: {"support": jm.interval(f(jnp.zeros(())), 9)}),
        ("init", lambda f: {"init": lambda key: f(jax.random.normal(key))}),
    ],
)
def test_data_in_the_other_parts_of_a_call(part, call):
    first, other = (parts(**call(in_map(helper(data)))) for data in (DATA, OTHER))
    assert differing(first, other) == {part}


def digests():
    functions = [place(helper(DATA)) for place in PLACES.values()]
    names = fingerprint.of_tree(None, frozenset("abcdefgh"))
    return [names, *(fingerprint.of_tree(stage(f, np.float32(0))) for f in functions)]


def test_another_process_has_the_same_digests():
    code = f"import json, {__name__} as tests; print(json.dumps(tests.digests()))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert json.loads(printed) == digests()


def by_callback(data):
    def keep(x):
        return jax.pure_callback(lambda x: x + data[2500], x, x, vmap_method="expand_dims")

    return keep


@pytest.mark.parametrize(
    ("part", "call"),
    [
        ("data", lambda data: {"logdensity": in_map(helper(data))}),
        ("keep", lambda data: {"keep": in_cond(helper(data))}),
        ("keep", lambda data: {"keep": by_callback(data)}),
    ],
)
def test_a_checkpoint_refuses_other_data_and_is_left_as_it_was(tmp_path, part, call):
    def run(data, draws):
        options = {"logdensity": lambda x: -x * x, "init": 0.5, "warmup": 0, "engine": "scan"}
        options |= call(data) | {"sampler": jm.Metropolis(scale=1.0), "checkpoint": tmp_path}
        return doubtful(key(), draws=draws, **options)

    run(DATA, 40)
    before = contents(tmp_path)
    with pytest.raises(jm.CheckpointError, match=f"differs in its .*{part}"):
        run(OTHER, 80)
    assert contents(tmp_path) == before
    assert run(DATA, 40).draw_count == 40
