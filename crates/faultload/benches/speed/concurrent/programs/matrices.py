"""Multiplies matrices in OpenBLAS. They hold small whole numbers, so the order of additions does not matter."""

import sys

import numpy

matrix = numpy.arange(250000, dtype=float).reshape(500, 500) % 17
print(sum((matrix @ matrix).sum() for _ in range(int(sys.argv[1]))))
