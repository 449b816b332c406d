"""Running a graph on the device: its compiled templates, their weights, and the contexts that run them."""
