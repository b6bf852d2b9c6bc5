"""Finding the same dense tensor under the different names that it circulates with."""

from engine.families.kinds import COMPANION_PREFIXES, DENOISER_PREFIXES
from engine.files.header import StoredTensor
from engine.operations.inputs import Input

# Each line holds interchangeable prefixes. Where one starts with another, the longer comes first.
_ALIASES = (
    ("first_stage_model.", "vae."),
    ("cond_stage_model.transformer.text_model.", "cond_stage_model.transformer."),
)
# Their presence changes how a model is sampled.
_MODE_MARKERS = ("v_pred", "ztsnr", "edm_mean", "edm_std")
_SCHEDULES = (
    *("betas", "alphas_cumprod", "alphas_cumprod_prev", "log_one_minus_alphas_cumprod"),
    *("posterior_variance", "posterior_log_variance_clipped", "posterior_mean_coef1"),
    *("posterior_mean_coef2", "sqrt_alphas_cumprod", "sqrt_one_minus_alphas_cumprod"),
    *("sqrt_recip_alphas_cumprod", "sqrt_recipm1_alphas_cumprod", "logvar"),
    *("model.model_sampling.sigmas", "denoiser.sigmas"),
)


def is_mode_marker(name: str) -> bool:
    return name in _MODE_MARKERS or name.startswith("edm_vpred.")


def is_schedule(name: str) -> bool:
    return name in _SCHEDULES


def _prefix_in_use(source: Input, prefixes: tuple[str, ...]) -> str | None:
    names = source.model.tensors
    return next((p for p in prefixes if any(name.startswith(p) for name in names)), None)


def respell(source: Input, anchor: Input) -> dict[str, StoredTensor]:
    """List an input's tensors under the names that they have, or would have, in the anchor."""
    tensors, known = source.model.tensors, anchor.model.tensors
    renamed: dict[str, str] = {}
    for prefixes in _ALIASES:
        old, new = _prefix_in_use(source, prefixes), _prefix_in_use(anchor, prefixes)
        if old and new and old != new:
            renamed |= {n: new + n.removeprefix(old) for n in tensors if n.startswith(old)}
    old, new = (_prefix_in_use(side, DENOISER_PREFIXES) or "" for side in (source, anchor))
    if old != new:
        # Without a prefix, the denoiser is whatever belongs to nothing else.
        renamed |= {
            name: new + name.removeprefix(old)
            for name in tensors
            if name.startswith(old)
            and not (
                name.startswith(COMPANION_PREFIXES) or is_mode_marker(name) or is_schedule(name)
            )
        }
    # A name that the anchor has needs no other, and none may take another tensor's place.
    return {
        name if name in known or renamed.get(name, name) in tensors else renamed[name]: tensor
        for name, tensor in tensors.items()
    }
