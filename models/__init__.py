"""Ready-made models. Each uses only the public interface, so each is an example to copy."""

from .latent_sde import LatentSDE

__all__ = ["LatentSDE"]
