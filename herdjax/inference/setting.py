"""What a study is given, which stays the same from one stage to the next."""

from typing import NamedTuple

from herdjax.inference.mode import Seed
from herdjax.inference.model import NoiseSetting
from herdjax.inference.priors import Prior


class Setting(NamedTuple):
    prior: Prior
    noise: NoiseSetting
    seed: int
    clusters: list[Seed]  # of the user's posterior draws. With any, the search makes no starts of its own.
