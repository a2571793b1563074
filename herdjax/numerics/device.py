"""Which kind of device the program being built is for."""

import jax


def on_cpu() -> bool:
    """Whether the device in use is a CPU: that of `jax.default_device` if one is set, or else the default backend's."""
    device = jax.default_device.value  # None, a device, or the name of a platform
    return (jax.default_backend() if device is None else getattr(device, "platform", device)) == "cpu"
