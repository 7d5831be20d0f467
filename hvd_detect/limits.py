"""What is refused as too large. Each is well above real use."""

# TensorFlow decodes no larger image.
MOST_PIXELS = 2**29 // 3
MOST_BOXES = 50_000  # in one image
MOST_RECORD_BYTES = 2**30
MOST_TEXT_BYTES = 2**26  # of one image's XML or labels, a label map or a YAML file
MOST_XML_BYTES = 2**27  # of CVAT's file for all images
MOST_REACH = 10  # of a polygon's corner, in sides of its image
MOST_OUTLINE = 2_000_000  # px, along an object's polygons
MOST_NESTING = 32
MOST_FRACTION = 1.5  # of a side; a larger coordinate is in pixels
MOST_KEYPOINTS = 512  # of an object
