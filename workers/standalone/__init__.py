"""The code that an export carries with it. It needs torch and diffusers, and nothing else of this package."""
