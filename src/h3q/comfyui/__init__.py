"""The ComfyUI nodes. ComfyUI itself is imported only when one runs, and diffusers never.

``nodes`` declares them, and ``patch`` attaches h3q to a model. At each step ``forward`` asks ``neighbours`` what other
nodes have patched and ``choice`` which attention to use, then runs the blocks on the layers that ``weights`` borrows.
"""
