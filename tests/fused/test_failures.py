"""Whatever fails in the fused engine, `auto` samples on scan, says why, and tries again later."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc import engines
from jmcmc.engines.fused import arithmetic, builds, runtime, toolchain
from tests.checks import assert_mean, key
from tests.fused import test_jobs
from tests.fused.machines import assert_same, fuse


def sample(key, centre, **options):
    """Each `centre` is a new model."""

    def logdensity(x):
        return -(abs(x - centre) ** 2) / 2

    return jm.sample(key, logdensity, centre, jm.Metropolis(2.0), draws=4000, **options)


def compiler_script(folder, monkeypatch, line):
    """Make $CXX run a line of shell, and then the real compiler."""
    script = folder / "compiler"
    script.write_text(f'#!/bin/sh\n{line}\nexec {shutil.which("c++")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


@pytest.fixture
def outage(tmp_path, monkeypatch):
    """A file. While it exists, the compiler fails."""
    assert test_jobs.chosen(jnp.sin) == "fused"
    flag = tmp_path / "outage"
    flag.touch()
    compiler_script(tmp_path, monkeypatch, f"if [ -e {flag} ]; then echo no space >&2; exit 1; fi")
    return flag


@pytest.mark.quick
def test_a_compiler_that_fails_once(outage):
    result = sample(key(), 1.25, warmup=0)
    assert result.engine == "scan" and "no space" in result.engine.reason
    assert_mean(result.draws, 1.25, 0.2)
    with pytest.raises(RuntimeError, match="no space"):
        sample(key(), 1.25, warmup=0, engine="fused")
    outage.unlink()
    assert sample(key(), 1.25, warmup=0).engine == "fused"


def test_a_compiler_that_fails_in_a_checkpointed_warmup(outage, tmp_path):
    result = sample(key(), 1.5, warmup=50, checkpoint=tmp_path / "run")
    assert result.engine == "scan" and "no space" in result.engine.reason
    assert_mean(result.draws, 1.5, 0.2)


def test_a_compiler_that_fails_under_jit(outage):
    result = jax.jit(lambda key: sample(key, 1.75, warmup=0))(key())
    assert result.engine == "scan" and "no space" in result.engine.reason
    assert_mean(result.draws, 1.75, 0.2)


def test_a_kernel_that_fails_after_it_was_traced(outage, monkeypatch):
    job, scales = test_jobs.job(), np.float32([1.0, 0.5])

    def scaled(run):
        x, *rest = job.shared
        return jax.jit(jax.vmap(lambda scale: run(job._replace(shared=(scale * x, *rest)))))

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "prepare", lambda source: None)
        traced = scaled(lambda job: fuse("host", job)).trace(scales)
    monkeypatch.setattr(runtime, "kernels", builds.Builds())
    with pytest.warns(RuntimeWarning, match="no space"):
        program = traced.lower().compile()
    assert_same(program(scales), scaled(engines.scan.run)(scales))


def test_a_translator_that_raises(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(arithmetic.ELEMENTWISE, "abs", lambda x: {}["oops"])
        result = sample(key(), 2.25, warmup=0)
        assert "KeyError" in test_jobs.chosen(jnp.abs).reason
    assert result.engine == "scan" and "KeyError: 'oops'" in result.engine.reason
    assert sample(key(), 2.25, warmup=0).engine == "fused"


def test_a_launch_that_fails():
    def work(engine):
        if engine != "scan":
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_INVALID_PTX")
        return engine

    ran, reported = engines.attempt(work, "auto")
    assert ran == reported == "scan" and "CUDA_ERROR_INVALID_PTX" in reported.reason


ANSWER = 'extern "C" int answer() { return 42; }'


def test_a_temporary_folder_that_cannot_be_removed(monkeypatch, tmp_path):
    def on_nfs(*_, **__):
        raise OSError(errno.ENOTEMPTY, "Directory not empty")

    monkeypatch.setattr(toolchain.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "rmdir", on_nfs)
    assert toolchain.compile_library(ANSWER).answer() == 42


def test_a_compiler_with_arguments(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -pthread '-DANSWER=6 * 7'")
    assert toolchain.compile_library(ANSWER.replace("42", "ANSWER")).answer() == 42


@pytest.mark.parametrize("flag", ["-march=native", "-lgcc"])
def test_a_compiler_that_rejects_a_flag(flag, tmp_path, monkeypatch):
    compiler_script(tmp_path, monkeypatch, f'case "$*" in *{flag}*) exit 1;; esac')
    assert test_jobs.chosen(lambda x: x + len(flag)) == "fused"


def test_helpers_in_libgcc_are_linked():
    """Atomic operations are such on ARMv8.0, as 128-bit division is everywhere."""
    source = (
        'extern "C" int ratio(int a, int b) { return (__int128(a) << 70) / (__int128(b) << 70); }'
    )
    assert toolchain.compile_library(source).ratio(84, 2) == 42


def python(script):
    command = [sys.executable, "-c", f"import jax, jax.numpy as jnp, jmcmc as jm\n{script}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_thread_that_outlives_the_main_one():
    script = """
import threading
def late():
    threading.main_thread().join()
    sampler = jm.Metropolis(2.0)
    print(jm.sample(jax.random.key(0), lambda x: -x * x, 0.0, sampler, warmup=0).engine.name)
threading.Thread(target=late).start()
"""
    printed, errors = python(script).communicate()
    assert printed == "fused\n", errors


@pytest.mark.parametrize("warmup", [0, 100])
def test_ctrl_c_twice_stops_an_endless_loop(warmup):
    script = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
def sample(stride, draws=1000):
    def logdensity(x):  # With a stride of 0, it never ends, other than at the start.
        return -x * x + jax.lax.while_loop(lambda t: t < abs(x), lambda t: t + stride[0], 0.0) / 99
    options = dict(warmup={warmup}, draws=draws)
    return jm.sample(jax.random.key(0), logdensity, 0.0, jm.Metropolis(1.0), **options)
sample(jnp.ones(1))
try:
    print("started", flush=True)
    sample(jnp.zeros(1))
except KeyboardInterrupt:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("stopped", sample(jnp.ones(1)).engine.name)
"""
    process = python(script)
    try:
        assert process.stdout.readline() == "started\n"
        for _ in range(2):
            time.sleep(1)
            process.send_signal(signal.SIGINT)
        printed, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert printed == "stopped fused\n", errors
