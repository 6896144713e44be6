"""What the four scripts share. They are plain OpenCV 4 programs, started as: SCRIPT PROTOTXT WEIGHTS PICTURE RESULT"""

import sys
import time

import cv2
import numpy as np

prototxt, weights, picture, result = sys.argv[1:5]


def serve(process):
    """Save the result for the picture. Then, for each line that is read, process it again and print the seconds."""
    frame = cv2.imread(picture)
    np.save(result, process(frame))
    for _ in sys.stdin:
        start = time.perf_counter()
        process(frame)
        print(time.perf_counter() - start, flush=True)
