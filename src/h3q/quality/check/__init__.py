"""``h3q check``: whether the kernels are right on this machine, and what each shortcut costs on the user's weights."""
