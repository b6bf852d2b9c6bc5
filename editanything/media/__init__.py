"""Pictures and video as people have them, in and out."""
