"""Importing diffusers and transformers, which h3q puts off until it needs them."""

import threading

VAE_LIBRARY = "diffusers.models.autoencoders"

# Both import lazily, which isn't safe from two threads. Hold this to import or build from them.
LIBRARY_LOCK = threading.RLock()
