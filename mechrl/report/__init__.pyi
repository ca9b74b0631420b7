from .analysis import analyse as analyse
from .page import Finding as Finding
from .page import Panel as Panel
from .page import Report as Report
from .training import of_training as of_training
