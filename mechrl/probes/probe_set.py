"""Several probes in one file."""

from dataclasses import dataclass

from mechrl.core.files import Stored
from mechrl.probes.probe import Probe


@dataclass(frozen=True, eq=False)
class ProbeSet(Stored):
    """What an estimator with several targets saves: a probe for each."""

    probes: list[Probe]
