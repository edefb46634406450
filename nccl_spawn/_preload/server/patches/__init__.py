"""What makes a forked rank more like one that has imported the modules for itself."""
