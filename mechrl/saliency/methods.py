"""The methods that share one signature, by name."""

from collections.abc import Callable

from mechrl.saliency.cams import grad_cam, grad_cam_plus_plus, score_cam
from mechrl.saliency.gradients import gradient, input_x_gradient, integrated_gradients, smoothgrad
from mechrl.saliency.perturbation.minimal import minimal_mask
from mechrl.saliency.perturbation.objects import object_masking
from mechrl.saliency.perturbation.random_masks import rise
from mechrl.saliency.perturbation.spots import blur, sarfa
from mechrl.saliency.perturbation.windows import occlusion
from mechrl.saliency.relevance.layerwise import lrp
from mechrl.saliency.result import Saliency

# Each is called as method(agent, obs, target=..., state=...), and has a default for the rest.
METHODS: dict[str, Callable[..., Saliency]] = {
    "gradient": gradient,
    "input_x_gradient": input_x_gradient,
    "integrated_gradients": integrated_gradients,
    "smoothgrad": smoothgrad,
    "occlusion": occlusion,
    "blur": blur,
    "object_masking": object_masking,
    "sarfa": sarfa,
    "rise": rise,
    "minimal_mask": minimal_mask,
    "grad_cam": grad_cam,
    "grad_cam_plus_plus": grad_cam_plus_plus,
    "score_cam": score_cam,
    "lrp": lrp,
}
