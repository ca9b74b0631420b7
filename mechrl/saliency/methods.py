"""The methods that share one signature, by name."""

from collections.abc import Callable

from mechrl.saliency.gradients import gradient, integrated_gradients
from mechrl.saliency.objects import object_masking
from mechrl.saliency.perturbation import blur, occlusion, rise, sarfa
from mechrl.saliency.relevance import lrp
from mechrl.saliency.result import Saliency

# Each is called as method(agent, obs, target=..., state=...), and has a default for the rest.
METHODS: dict[str, Callable[..., Saliency]] = {
    "gradient": gradient,
    "integrated_gradients": integrated_gradients,
    "occlusion": occlusion,
    "blur": blur,
    "object_masking": object_masking,
    "sarfa": sarfa,
    "rise": rise,
    "lrp": lrp,
}
