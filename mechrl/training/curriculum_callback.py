"""A concept curriculum in Stable-Baselines3's training loop."""

from typing import TYPE_CHECKING

from stable_baselines3.common.callbacks import BaseCallback

from mechrl.adapters import sb3

if TYPE_CHECKING:
    from mechrl.training.curriculum import Curriculum


class CurriculumCallback(BaseCallback):
    """Updates the weights between rollouts, and logs them under `curriculum/`."""

    def __init__(self, curriculum: "Curriculum", every: int) -> None:
        super().__init__()
        self.curriculum, self.every, self._due = curriculum, every, 0

    def _on_training_start(self) -> None:
        if not self.training_env.has_attr("set_task_weights"):
            raise ValueError(
                "The model's environment does not draw the curriculum's tasks. Make it with "
                "curriculum.make_env, as in make_vec_env(curriculum.make_env, 8)."
            )
        self._due = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps < self._due:
            return
        self._due = self.model.num_timesteps + self.every
        # Wrapped anew, for VecNormalize's present statistics.
        self.curriculum.update(sb3.wrap(self.model), vector_env=self.training_env)
        for task, weight in self.curriculum.weights.items():
            # SB3's printed table cuts long names short, and raises if two then coincide.
            self.logger.record(f"curriculum/{task}", weight, exclude=("stdout", "log"))

    def _on_step(self) -> bool:
        return True
