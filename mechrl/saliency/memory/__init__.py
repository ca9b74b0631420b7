"""Which earlier steps a decision rests on."""

from mechrl.saliency.memory.frames import drop_frames, state_gradients
from mechrl.saliency.memory.horizon import Horizon
from mechrl.saliency.memory.routes import attention_rollout, gate_analysis

__all__ = ["Horizon", "attention_rollout", "drop_frames", "gate_analysis", "state_gradients"]
