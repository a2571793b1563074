"""The problems, in the sets that are reported apart."""

from benchmarks.evidence.fresh import FRESH
from benchmarks.evidence.further import FURTHER
from benchmarks.evidence.held_out import HELD_OUT
from benchmarks.evidence.problems import FIRST
from benchmarks.evidence.realistic import REALISTIC

SETS = {"first": FIRST, "further": FURTHER, "held-out": HELD_OUT, "realistic": REALISTIC, "fresh": FRESH}
PROBLEMS = FIRST | FURTHER | HELD_OUT | REALISTIC | FRESH
