"""Running networks on pictures and video."""
