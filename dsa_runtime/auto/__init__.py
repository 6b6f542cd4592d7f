"""`sync="auto"`: a group measures its costs at start-up, and divides a call if that pays."""
