"""Line drawings from soft boundary maps. numba is slow to import, so import these modules only to draw."""

# The shorter side at which ControlNet makes its scribbles.
SCRIBBLE_SIDE = 512
