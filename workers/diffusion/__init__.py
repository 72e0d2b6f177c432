"""The mathematics of diffusion: objectives, samplers and the conditioning of upsamplers."""
