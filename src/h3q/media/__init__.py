"""Reading pictures, video and audio as a viewer would see them, and writing clips."""
