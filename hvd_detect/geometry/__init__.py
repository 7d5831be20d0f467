"""Pure functions of boxes and masks, with shapes that XLA can fix at compile time.

A box is [x0, y0, x1, y1] in pixels. Pixel i covers [i, i + 1), so a width is x1 - x0.
A size is (height, width).
"""
