"""Line drawings from soft boundary maps. numba is slow to import, so import these modules only to draw."""
