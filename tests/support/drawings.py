"""Digits drawn off-centre with a thin pen."""

import numpy as np
from PIL import Image, ImageDraw


def arc(x, y, across, down, start, end):
    angles = np.deg2rad(np.linspace(start, end, 24))
    return list(zip(x + across * np.cos(angles), y + down * np.sin(angles), strict=True))


# The pen's paths in a box of 6×10.
STROKES = [
    [arc(3, 5, 3, 5, 0, 360)],
    [[(3.6, 0), (2.6, 10)]],
    [[*arc(3, 2.6, 2.7, 2.6, 190, 400), (0, 10), (6.5, 9.8)]],
    [arc(2.8, 2.4, 2.7, 2.4, 210, 450) + arc(2.8, 7.4, 3.1, 2.6, 270, 510)],
    [[(1.2, 0), (0, 5.6), (6.4, 5.4)], [(5, 0.4), (4.6, 10)]],
    [[(6, 0), (1.2, 0.2), (0.8, 4.4), *arc(2.8, 7, 3, 3, 240, 510)]],
    [arc(5, 7, 5, 7, 265, 180) + arc(2.9, 7.4, 2.9, 2.6, 180, -170)],
    [[(0, 0.3), (6.4, 0), (2.2, 10)]],
    [arc(3, 2.3, 2.4, 2.3, 0, 360), arc(3, 7.3, 2.9, 2.7, 0, 360)],
    [arc(3, 2.6, 2.7, 2.6, 0, 360), [(5.7, 2), (4.8, 10)]],
]


def drawn(digit, paper="white", pen="black", mode="RGB"):
    picture = Image.new(mode, (400, 300), paper)
    left, top = (30, 25) if digit % 2 else (290, 150)
    for stroke in STROKES[digit]:
        ImageDraw.Draw(picture).line([(left + 11 * x, top + 11 * y) for x, y in stroke], pen, 2)
    return picture
