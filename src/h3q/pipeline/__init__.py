"""From a prompt to a clip: diffusers supplies conditioning, packing, schedulers and VAEs around our transformer."""
