"""Causal Self-Talk: messages that an agent sends itself, which explain it and can control it."""

from mechrl.selftalk.channel import SelfTalk
from mechrl.selftalk.injection import Inject
from mechrl.selftalk.losses import distillation_loss, grounding_loss, reconstruction_loss
from mechrl.selftalk.measures import faithfulness
from mechrl.selftalk.result import MessageFaithfulness
from mechrl.selftalk.trajectory import Trajectory, unroll
from mechrl.selftalk.variants import Variant
from mechrl.selftalk.vocabulary import Vocabulary

__all__ = [
    "Inject",
    "MessageFaithfulness",
    "SelfTalk",
    "Trajectory",
    "Variant",
    "Vocabulary",
    "distillation_loss",
    "faithfulness",
    "grounding_loss",
    "reconstruction_loss",
    "unroll",
]
