"""The built-in diffusion stage and its text encoder."""
