"""What training minimizes, a file for each task."""
