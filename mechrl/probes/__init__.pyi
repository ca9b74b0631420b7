from .fitting import fit as fit
from .probe import Probe as Probe
from .scores import ProbeScores as ProbeScores
