"""The timesteps that sampling visits. Needs no torch."""

# The cosine schedule's last timesteps hold almost no signal, and destabilise the solver.
_FIRST, _LAST = 995, 1


def sampling_timesteps(steps: int) -> list[int]:
    """Returns them from noise to image, closer together as they go.

    The last step jumps to the mean of all likely images, which erases whatever is finer than the noise that was
    left. Evenly spaced, 25 steps would jump from timestep 40, and lose most of the grain that an upsampler adds.
    """
    if steps == 1:
        return [_FIRST]
    curve = (round((_FIRST - _LAST) * (left / (steps - 1)) ** 2) for left in range(steps))
    return [_LAST + max(timestep, left) for left, timestep in enumerate(curve)][::-1]
