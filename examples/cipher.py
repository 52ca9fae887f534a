"""Break a substitution cipher, by sampling its key under the letter pairs of English."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm

ALPHABET = "abcdefghijklmnopqrstuvwxyz "
MESSAGE = """the keeper of the lighthouse wrote down the state of the weather every morning and
every evening for more than thirty years he noted the direction of the wind the height of the waves
and the names of the ships that passed before the harbour when the light was replaced by a machine
his books were put in a box and forgotten until a student found them in the cellar of the town
hall and saw that they made the longest record of storms on that part of the coast"""


def letters(text):
    return np.array([ALPHABET.index(letter) for letter in re.sub("[^a-z]+", " ", text.lower())])


def count_pairs(numbers):
    return np.bincount(27 * numbers[:-1] + numbers[1:], minlength=27**2).reshape(27, 27)


english = 1 + count_pairs(letters(" ".join(topics.values())))  # Python's own manual
log_next = jnp.log(english / english.sum(1, keepdims=True))
secret = np.random.default_rng(0).permutation(27)[letters(MESSAGE)]
pairs = count_pairs(secret)
first, second = np.nonzero(pairs)


def logdensity(meaning):  # meaning[i] is the letter that symbol i stands for
    return (pairs[first, second] * log_next[meaning[first], meaning[second]]).sum()


def main(draws=15_000, **options):
    # Untempered chains each stick at some wrong key, and the run says that it is not ok.
    sampler = jm.Tempered(jm.Permute())
    options |= {"support": jm.permutation, "draws": draws}
    result = jm.sample(jax.random.key(0), logdensity, np.arange(27), sampler, **options)
    keys = np.asarray(result.draws).reshape(-1, 27)
    likeliest = (keys[..., None] == np.arange(27)).mean(0).argmax(1)
    return result, "".join(ALPHABET[number] for number in likeliest[secret])


if __name__ == "__main__":
    print(main()[1])
