"""Gets ready what a process starts from: the image, a copy of the project, its dependencies and its HOME."""
