"""Gets ready all that a process starts from: its image, a copy of its project, its dependencies and its kept HOME.

`provisioner` runs those steps. Every file goes through the backend's storage, and none lies at a path known here.
"""
