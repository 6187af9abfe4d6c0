"""The text encoder and the two VAEs, from a diffusers folder or a ComfyUI file."""
