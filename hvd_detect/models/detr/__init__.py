"""Detectors whose queries each answer for at most one object, and so need no NMS: DETR and D-FINE.

Here, a query's box is its centre and its sides, as fractions: [x, y, width, height].
"""
