"""The methods that share one signature, by name."""

from collections.abc import Callable

from mechrl.saliency.gradients import gradient, integrated_gradients
from mechrl.saliency.result import Saliency

# Each is called as method(agent, obs, target=..., state=...), and has a default for the rest.
METHODS: dict[str, Callable[..., Saliency]] = {
    "gradient": gradient,
    "integrated_gradients": integrated_gradients,
}
