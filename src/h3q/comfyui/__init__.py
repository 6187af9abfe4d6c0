"""ComfyUI nodes. ComfyUI itself is imported only when one runs, and diffusers never."""
