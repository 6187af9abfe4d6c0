"""From a prompt to a clip: options become a request, which is planned, encoded, denoised, decoded and written."""
