"""What is refused as too large. Each is well above real use."""

# TensorFlow decodes no larger image.
MOST_PIXELS = 2**29 // 3
MOST_BOXES = 50_000  # in one image
MOST_RECORD_BYTES = 2**30
MOST_TEXT_BYTES = 2**26  # of one image's XML or labels, a list or a YAML file
MOST_LABEL_MAP_BYTES = 2**23
MOST_XML_BYTES = 2**27  # of CVAT's file for all images
MOST_TABLE_BYTES = 2**32  # Open Images' largest CSV file has 2.3 GB
MOST_LINES = 4_000_000  # of a list or of labels
MOST_TAGS = 8_000_000  # of an XML file
MOST_ERRORS = 10_000  # in one file, after which the rest is not read
MOST_REACH = 10  # of a polygon's corner, in sides of its image
MOST_OUTLINE = 2_000_000  # px, along an object's polygons
MOST_NESTING = 32
MOST_FRACTION = 1.5  # of a side; a larger coordinate is in pixels
MOST_KEYPOINTS = 512  # of an object
