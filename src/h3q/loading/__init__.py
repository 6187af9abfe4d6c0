"""From a user's options to modules: finding files, opening them and building the models."""
